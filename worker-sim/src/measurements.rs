//! Reads a `.measurements` file: `key = value;` pairs, in the part of libconfig's syntax that
//! Clockwork's files use.

use std::collections::BTreeMap;

use worker_core::ModelProfile;

const MAX_BATCH_SIZES: usize = 1024;

/// Sizes that the file leaves out come from `defaults`. An error names the line.
pub(crate) fn parse(text: &str, defaults: ModelProfile) -> Result<ModelProfile, String> {
    let mut scanner = Scanner { text, rest: text };
    let mut values = BTreeMap::new();
    while !scanner.skip_blanks()?.is_empty() {
        let key = scanner.word().to_ascii_lowercase();
        if key.is_empty() || !scanner.skip_blanks()?.starts_with(['=', ':']) {
            return Err(scanner.error("expected `key = value;`"));
        }
        scanner.rest = &scanner.rest[1..];
        scanner.skip_blanks()?;
        let value = scanner.word();
        if is_known(&key) {
            let Ok(number) = value.trim_end_matches('L').parse::<u64>() else {
                return Err(scanner.error(&format!("{key} must be a whole number, not {value:?}")));
            };
            if values.insert(key.clone(), number).is_some() {
                return Err(scanner.error(&format!("{key} is given twice")));
            }
        }
        scanner.rest = scanner.skip_blanks()?.trim_start_matches([';', ',']);
    }

    let exec_ns: BTreeMap<_, _> =
        values.iter().filter_map(|(key, &ns)| Some((batch_size(key)?, ns))).collect();
    if !exec_ns.contains_key(&1) {
        return Err("there is no `b1`, the execution time of batch size 1".into());
    }
    if exec_ns.len() > MAX_BATCH_SIZES {
        return Err(format!("there are more than {MAX_BATCH_SIZES} batch sizes"));
    }
    let size = |key, default| values.get(key).copied().unwrap_or(default);
    Ok(ModelProfile {
        input_bytes: size("input_size", defaults.input_bytes),
        output_bytes: size("output_size", defaults.output_bytes),
        weights_bytes: size("weights_size", defaults.weights_bytes),
        load_ns: *values.get("weights").ok_or("there is no `weights`, the load time")?,
        exec_ns: exec_ns.into_iter().collect(),
    })
}

fn batch_size(key: &str) -> Option<u32> {
    key.strip_prefix('b')?.parse().ok().filter(|&size| size > 0)
}

fn is_known(key: &str) -> bool {
    matches!(key, "weights" | "input_size" | "output_size" | "weights_size")
        || batch_size(key).is_some()
}

struct Scanner<'a> {
    text: &'a str,
    rest: &'a str,
}

impl<'a> Scanner<'a> {
    /// Passes over white space and comments, and returns what follows.
    fn skip_blanks(&mut self) -> Result<&'a str, String> {
        loop {
            self.rest = self.rest.trim_start();
            if self.rest.starts_with('#') || self.rest.starts_with("//") {
                self.rest = self.rest.trim_start_matches(|c| c != '\n' && c != '\r');
            } else if let Some(comment) = self.rest.strip_prefix("/*") {
                self.rest = comment
                    .split_once("*/")
                    .ok_or_else(|| self.error("this comment never ends"))?
                    .1;
            } else {
                return Ok(self.rest);
            }
        }
    }

    /// A quoted string, or everything up to the next space or punctuation.
    fn word(&mut self) -> &'a str {
        let quoted = self.rest.strip_prefix('"').and_then(|inside| Some(inside.find('"')? + 2));
        let plain = || self.rest.find(|c: char| c.is_whitespace() || "=:;,#/".contains(c));
        let word;
        (word, self.rest) = self.rest.split_at(quoted.or_else(plain).unwrap_or(self.rest.len()));
        word
    }

    fn error(&self, problem: &str) -> String {
        let read = &self.text[..self.text.len() - self.rest.len()];
        format!("line {}: {problem}", 1 + read.trim_end().matches('\n').count())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parsed(text: &str) -> Result<ModelProfile, String> {
        parse(
            text,
            ModelProfile {
                input_bytes: 7,
                output_bytes: 8,
                weights_bytes: 9,
                load_ns: 0,
                exec_ns: vec![],
            },
        )
    }

    #[test]
    fn every_spelling_reads_alike() {
        let text = "# a\r\nweights = 50L; // b\r\nb16 : 30 /* c\n */ B1=10,name = \"x; y\"\nb2\t=\t20;output_size=4";
        let exec_ns = vec![(1, 10), (2, 20), (16, 30)];
        assert_eq!(
            parsed(text),
            Ok(ModelProfile {
                input_bytes: 7,
                output_bytes: 4,
                weights_bytes: 9,
                load_ns: 50,
                exec_ns
            })
        );
    }

    #[test]
    fn errors_name_the_line_and_the_cause() {
        for (text, expected) in [
            ("weights = 1;\nb1 = 2.5;", "line 2: b1 must be a whole number, not \"2.5\""),
            ("weights = 1;\nb1 = 2,730,000;", "line 2: expected `key = value;`"),
            ("b1 = 1;\n\nb1 = 2;", "line 3: b1 is given twice"),
            ("b1 = 1; /* x", "line 1: this comment never ends"),
            ("b1 = 1;", "there is no `weights`, the load time"),
            ("weights = 1; b2 = 1;", "there is no `b1`, the execution time of batch size 1"),
        ] {
            assert_eq!(parsed(text).unwrap_err(), expected);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn blanks_and_comments_change_nothing(load: u64, exec: u64, gap in "( |\t|\r\n|#[a-z=;]*\n|//[a-z*]*\n|/\\*[a-z\n#]*\\*/){0,3}", end in "L?(;|,| )") {
            let profile = parsed(&format!("{gap}weights{gap}={gap}{load}{end}{gap}b1{gap}:{gap}{exec}{end}{gap}")).unwrap();
            prop_assert_eq!((profile.load_ns, profile.exec_ns), (load, vec![(1, exec)]));
        }

        #[test]
        fn any_text_is_a_profile_or_an_error(text in "(weights|b1|b[0-9]|[=:;,\"#/* \n]|[0-9]{1,21}|\\PC){0,30}") {
            match parsed(&text) {
                Ok(profile) => prop_assert_eq!(profile.exec_ns[0].0, 1),
                Err(error) => prop_assert!(error.starts_with("line ") || error.starts_with("there ")),
            }
        }
    }
}
