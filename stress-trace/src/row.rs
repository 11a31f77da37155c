//! One row's cells, in buffers that serve every row in turn.

pub const MAX_ROW_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct Row {
    /// The cells end to end, and then spare room.
    pub bytes: Vec<u8>,
    /// Where each cell ends, and then spare room.
    pub ends: Vec<usize>,
    pub width: usize,
    /// The line on which it starts.
    pub line: u64,
}

impl Row {
    /// Empty if the row is short.
    #[inline]
    pub fn get(&self, index: usize) -> &[u8] {
        if index >= self.width {
            return &[];
        }
        let start = if index == 0 { 0 } else { self.ends[index - 1] };
        &self.bytes[start..self.ends[index]]
    }

    /// The cells with nothing between them.
    pub fn joined(&self) -> &[u8] {
        &self.bytes[..self.ends[..self.width].last().copied().unwrap_or(0)]
    }

    pub fn texts(&self) -> Vec<String> {
        (0..self.width)
            .map(|index| String::from_utf8_lossy(self.get(index)).trim().into())
            .collect()
    }
}
