//! A TOML file whose every complaint names its line.

use std::os::unix::fs::PermissionsExt;
use std::{fmt::Display, path::Path};

use stress_report::json::FORMAT;
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use crate::Failure;

const MAX_FILE_MIB: u64 = 4;
/// Parsing takes about 100 bytes for each, even for a lone comma.
const MAX_TOKENS: usize = 1_000_000;

pub struct Document {
    /// What to call it in messages.
    pub origin: String,
    pub text: String,
    /// Its file is kept from other users, so its copies must be too.
    pub is_private: bool,
}

impl Document {
    pub fn read(path: &Path) -> Result<Self, Failure> {
        let text = clockwork_io::text::read(path, MAX_FILE_MIB)
            .map_err(|error| Failure::bad_input(format!("cannot read {path:?}: {error}")))?;
        let is_private = !path.metadata().is_ok_and(|file| file.permissions().mode() & 0o004 != 0);
        let document = Self { origin: path.display().to_string(), text, is_private };
        match document.text.find(char::REPLACEMENT_CHARACTER) {
            Some(offset) => Err(document.error(offset, "this is not UTF-8; save the file as that")),
            None => Ok(document),
        }
    }

    /// The top-level table, once any `format` number is known to be one that we read.
    pub fn root(&self) -> Result<Table<'_>, Failure> {
        if let Some(token) = toml_parser::Source::new(&self.text).lex().nth(MAX_TOKENS) {
            let problem = "the file is over the limit of a million words, marks and spaces";
            return Err(self.error(token.span().start(), problem));
        }
        let entries = DeTable::parse(&self.text).map_err(|error| {
            self.error(error.span().map_or(0, |span| span.start), error.message())
        })?;
        let mut root = Table { document: self, offset: 0, entries: entries.into_inner() };
        if let Some(DeValue::Integer(format)) = root.get("format") {
            if format.as_str() != FORMAT.to_string() {
                let problem = format!("this version reads format {FORMAT}, not {format}");
                return Err(root.error("format", problem));
            }
            root.entries.remove("format");
        }
        Ok(root)
    }

    fn place(&self, offset: usize) -> String {
        let line = self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
        format!("{}, line {line}", self.origin)
    }

    fn error(&self, offset: usize, problem: impl Display) -> Failure {
        Failure::bad_input(problem).about(self.place(offset))
    }
}

pub struct Table<'a> {
    document: &'a Document,
    offset: usize,
    entries: DeTable<'a>,
}

impl<'a> Table<'a> {
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(|key| key.get_ref().as_ref())
    }

    pub fn get(&self, key: &str) -> Option<&DeValue<'a>> {
        self.entries.get(key).map(Spanned::get_ref)
    }

    /// The key's line, or the table's first if it has no such key.
    pub fn place(&self, key: &str) -> String {
        let found = self.entries.get_key_value(key);
        self.document.place(found.map_or(self.offset, |(key, _)| key.span().start))
    }

    pub fn error(&self, key: &str, problem: impl Display) -> Failure {
        Failure::bad_input(problem).about(self.place(key))
    }

    pub fn refuse_other_keys(&self, valid: &[&str]) -> Result<(), Failure> {
        self.keys().find(|key| !valid.contains(key)).map_or(Ok(()), |key| {
            let hint = nearest(key, valid.iter().copied()).unwrap_or_default();
            Err(self.error(key, format!("unknown key {key:?}; the nearest valid key is {hint:?}")))
        })
    }

    pub fn switch(&self, key: &str) -> Result<bool, Failure> {
        match self.get(key) {
            None => Ok(false),
            Some(DeValue::Boolean(is_on)) => Ok(*is_on),
            Some(_) => Err(self.error(key, format!("{key} must be true or false, without quotes"))),
        }
    }

    /// A single value, as it would be typed after a flag.
    pub fn text(&self, key: &str) -> Result<Option<String>, Failure> {
        self.get(key).map(|value| self.spell(key, value)).transpose()
    }

    /// A list, or a single value as a list of one.
    pub fn list(&self, key: &str) -> Result<Vec<String>, Failure> {
        match self.get(key) {
            Some(DeValue::Array(items)) => {
                items.iter().map(|item| self.spell(key, item.get_ref())).collect()
            }
            _ => Ok(self.text(key)?.into_iter().collect()),
        }
    }

    /// `expected` says what `parse` accepts.
    pub fn parsed<T>(
        &self,
        key: &str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, Failure> {
        let bad = |text| self.error(key, format!("{key} cannot be {text:?}: expected {expected}"));
        self.text(key)?.map(|text| parse(&text).ok_or_else(|| bad(text))).transpose()
    }

    pub fn count(&self, key: &str, most: u32) -> Result<Option<u32>, Failure> {
        let parse = |text: &str| text.parse().ok().filter(|number| (1..=most).contains(number));
        self.parsed(key, &format!("a whole number from 1 to {most}"), parse)
    }

    /// One of `choices` as it is spelled there, from any case.
    pub fn choice(&self, key: &str, choices: &[&str]) -> Result<Option<String>, Failure> {
        let parse = |text: &str| {
            choices
                .iter()
                .find(|choice| choice.eq_ignore_ascii_case(text.trim()))
                .map(|&it| it.into())
        };
        self.parsed(key, &format!("one of {choices:?}"), parse)
    }

    pub fn table(&self, key: &str) -> Result<Option<Self>, Failure> {
        self.entries.get(key).map(|value| self.nested(key, value)).transpose()
    }

    /// Each `[[key]]`, or a lone `[key]`.
    pub fn tables(&self, key: &str) -> Result<Vec<Self>, Failure> {
        match self.get(key) {
            Some(DeValue::Array(items)) => {
                items.iter().map(|item| self.nested(key, item)).collect()
            }
            _ => Ok(self.table(key)?.into_iter().collect()),
        }
    }

    fn nested(&self, key: &str, value: &Spanned<DeValue<'a>>) -> Result<Self, Failure> {
        let DeValue::Table(entries) = value.get_ref() else {
            return Err(self.error(key, format!("{key} must be a table of keys and values")));
        };
        Ok(Self { document: self.document, offset: value.span().start, entries: entries.clone() })
    }

    fn spell(&self, key: &str, value: &DeValue) -> Result<String, Failure> {
        let bad = |problem| Err(self.error(key, format!("{key} {problem}")));
        match value {
            DeValue::String(text) if text.contains('\0') => bad("cannot hold a NUL character"),
            DeValue::String(text) => Ok(text.to_string()),
            DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
                .map_or_else(|_| bad("is too large"), |number| Ok(number.to_string())),
            DeValue::Float(number) => Ok(number.as_str().into()),
            DeValue::Array(_) => bad("takes one value here, not a list"),
            other => bad(&format!("takes a string or a number, not a {}", other.type_str())),
        }
    }
}

pub fn nearest<'a>(word: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase().replace('_', "-");
    let likeness = |known: &str| {
        strsim::jaro_winkler(known, &word) + strsim::normalized_damerau_levenshtein(known, &word)
    };
    known.max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn document(text: String) -> Document {
        Document { origin: "a.toml".into(), text, is_private: false }
    }

    #[test]
    fn a_choice_is_taken_in_any_case_and_given_in_its_own() {
        let choice = |word: &str| {
            let document = document(format!("kind = {word:?}"));
            document.root().unwrap().choice("kind", &["cuda", "sweep cpu"]).map_err(|it| it.message)
        };
        assert_eq!(choice("CUDA"), Ok(Some("cuda".into())));
        assert_eq!(choice("Sweep CPU "), Ok(Some("sweep cpu".into())));
        assert!(choice("cud").unwrap_err().contains("expected one of"));
    }

    #[test]
    fn a_flood_of_commas_is_refused_before_it_is_parsed() {
        let flood = document(format!("\nmodel = [{}]", ",".repeat(MAX_TOKENS)));
        let problem = flood.root().err().unwrap().message;
        assert!(problem.starts_with("a.toml, line 2: the file is over the limit"), "{problem}");
    }
}
