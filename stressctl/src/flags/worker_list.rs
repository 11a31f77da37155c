//! Turns `--workers` into addresses, reading any `@file`.

use stress_controller::Endpoint;

use crate::small_file;

const MAX_FILE_MIB: u64 = 16;

pub fn resolve(arguments: &[String]) -> Result<Vec<Endpoint>, String> {
    let mut workers = Vec::new();
    for argument in
        arguments.iter().map(|argument| argument.trim()).filter(|argument| !argument.is_empty())
    {
        match argument.strip_prefix('@') {
            Some(path) => {
                workers.extend(read(path).map_err(|problem| format!("{path:?}: {problem}"))?)
            }
            None => workers.push(argument.parse().map_err(|error| format!("{error}"))?),
        }
    }
    // Falling back on the simulator would let `--workers "$UNSET"` pass a fleet that it never saw.
    if workers.is_empty() && !arguments.is_empty() {
        return Err("the list is empty".into());
    }
    Ok(workers)
}

fn read(path: &str) -> Result<Vec<Endpoint>, String> {
    let bytes = small_file::read(path.as_ref(), MAX_FILE_MIB).map_err(|error| error.to_string())?;
    parse(&encoding_rs::UTF_8.decode(&bytes).0)
}

fn parse(text: &str) -> Result<Vec<Endpoint>, String> {
    let mut workers = Vec::new();
    for (line, number) in text.lines().flat_map(|line| line.split('\r')).zip(1..) {
        let fields = line.split('#').next().unwrap_or_default().split([',', ';']);
        for field in
            fields.map(|field| field.trim().trim_matches('"')).filter(|field| !field.is_empty())
        {
            workers.push(field.parse().map_err(|error| format!("line {number}: {error}"))?);
        }
    }
    if workers.is_empty() { Err("it lists no worker".into()) } else { Ok(workers) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_bad_line_is_named_and_an_empty_list_is_refused() {
        assert!(parse("a\r\n\r\nb:x").unwrap_err().starts_with("line 3: \"b:x\""));
        assert!(parse("# nobody\n").is_err() && resolve(&[String::new()]).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_way_a_file_is_saved_changes_nothing(hosts in prop::collection::vec("[a-z]{1,5}:[1-9][0-9]{0,3}", 1..5), end in "( |\t|,|;| # [ -~]{0,9})?(\n|\r\n|\r){1,3}") {
            let parsed = parse(&(hosts.join(&end) + &end)).unwrap();
            prop_assert_eq!(parsed.iter().map(Endpoint::to_string).collect::<Vec<_>>(), hosts);
        }
    }
}
