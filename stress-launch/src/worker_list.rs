//! Turns `--workers` into addresses, reading any `@file`.

use std::fmt::Display;

use stress_controller::Endpoint;

use crate::{Failure, small_file};

const MAX_FILE_MIB: u64 = 16;
/// As many as a controller takes. Each needs far more memory than its few bytes in the file.
const MAX_WORKERS: usize = 100_000;
const MAX_ADDRESS_BYTES: usize = 8192;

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
        let bad = |problem: &dyn Display| Failure::bad_input(format!("line {number}: {problem}"));
        for field in fields.map(|it| it.trim().trim_matches('"')).filter(|it| !it.is_empty()) {
            if workers.len() == MAX_WORKERS || field.len() > MAX_ADDRESS_BYTES {
                return Err(bad(&"a list can have 100,000 workers, and 8,192 bytes in an address"));
            }
            workers.push(field.parse().map_err(|error| bad(&error))?);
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

    #[test]
    fn a_list_is_refused_as_soon_as_it_is_too_large() {
        let full = "a,".repeat(MAX_WORKERS);
        assert_eq!(parse(&full).unwrap().len(), MAX_WORKERS);
        for extra in [full + "\nb", format!("a\n{}", "b".repeat(MAX_ADDRESS_BYTES + 1))] {
            assert!(parse(&extra).unwrap_err().message.starts_with("line 2: a list can have"));
        }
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
