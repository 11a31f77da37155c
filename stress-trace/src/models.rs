//! Numbers a trace's models by their names.

use std::{collections::HashMap, num::NonZeroU32};

use super::{TraceError, rows::Rows};

const MAX_MODELS: usize = 1_000_000;
const MAX_NAME_BYTES: usize = 4096;

/// Counted from 1, so that an `Option` of it takes four bytes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Model(NonZeroU32);

impl Model {
    fn new(index: usize) -> Self {
        Self(NonZeroU32::MIN.saturating_add(index as u32))
    }

    pub fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

#[derive(Default)]
pub struct Models {
    numbers: HashMap<Vec<u8>, Model>,
}

impl Models {
    /// That of the row, whose name is these columns joined by `/`. `None` if they are empty.
    pub fn number(&mut self, rows: &Rows, columns: &[usize]) -> Result<Option<Model>, TraceError> {
        let name = match *columns {
            [] => return Ok(None),
            [only] => rows.cell(only),
            _ => {
                let cells = columns.iter().map(|&column| rows.cell(column));
                &cells.filter(|cell| !cell.is_empty()).collect::<Vec<_>>().join(&b'/')
            }
        };
        let known = self.numbers.get(name).copied();
        if known.is_some() || name.is_empty() {
            return Ok(known);
        }
        if self.numbers.len() == MAX_MODELS || name.len() > MAX_NAME_BYTES {
            return Err(rows
                .problem("a trace can have a million models, and 4,096 bytes in a model's name"));
        }
        let next = Model::new(self.numbers.len());
        self.numbers.insert(name.into(), next);
        Ok(Some(next))
    }

    /// The names in order, so that the order of the rows makes no difference, and each model's new
    /// number by its old one.
    pub fn sorted(self) -> (Vec<String>, Vec<Model>) {
        let mut names: Vec<_> = self.numbers.into_iter().collect();
        names.sort_unstable();
        let mut renumbered = vec![Model::new(0); names.len()];
        names.iter().zip(0..).for_each(|((_, old), new)| renumbered[old.index()] = Model::new(new));
        (names.iter().map(|(name, _)| String::from_utf8_lossy(name).into()).collect(), renumbered)
    }
}
