//! Turns `--workers` into addresses, reading any `@file`.

use stress_controller::Endpoint;

use crate::{Failure, small_file};

const MAX_FILE_MIB: u64 = 16;

pub fn resolve(arguments: &[String]) -> Result<Vec<Endpoint>, Failure> {
    let mut workers = Vec::new();
    for argument in arguments.iter().map(|text| text.trim()).filter(|text| !text.is_empty()) {
        match argument.strip_prefix('@') {
            Some(path) => workers.extend(read(path).map_err(|e| e.about(format!("{path:?}")))?),
            None => workers.push(argument.parse().map_err(Failure::bad_input)?),
        }
    }
    // Falling back on the simulator would let `--workers "$UNSET"` pass a fleet that it never saw.
    if workers.is_empty() && !arguments.is_empty() {
        return Err(Failure::bad_input("the list is empty"));
    }
    Ok(workers)
}

fn read(path: &str) -> Result<Vec<Endpoint>, Failure> {
    let bytes = small_file::read(path.as_ref(), MAX_FILE_MIB).map_err(Failure::bad_input)?;
    parse(&encoding_rs::UTF_8.decode(&bytes).0)
}

fn parse(text: &str) -> Result<Vec<Endpoint>, Failure> {
    let mut workers = Vec::new();
    for (line, number) in text.lines().flat_map(|line| line.split('\r')).zip(1..) {
        let fields = line.split('#').next().unwrap_or_default().split([',', ';']);
        let bad = |error| Failure::bad_input(format!("line {number}: {error}"));
        for field in fields.map(|it| it.trim().trim_matches('"')).filter(|it| !it.is_empty()) {
            workers.push(field.parse().map_err(bad)?);
        }
    }
    if workers.is_empty() { Err(Failure::bad_input("it lists no worker")) } else { Ok(workers) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_bad_line_is_named_and_an_empty_list_is_refused() {
        assert!(parse("a\r\n\r\nb:x").unwrap_err().message.starts_with("line 3: \"b:x\""));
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
