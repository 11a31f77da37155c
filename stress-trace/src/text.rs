//! From a file as people save it to UTF-8 whose every line ends in `\n`.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Cursor, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const HEAD_BYTES: usize = 1 << 20;

pub type Stream = BufReader<Box<dyn Read>>;

pub struct Text {
    /// The start, to look for a header in.
    pub head: Vec<u8>,
    rest: Box<dyn Read>,
}

impl Text {
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut file = BufReader::new(File::open(path)?);
        let is_gzip = file.fill_buf()?.starts_with(GZIP_MAGIC);
        let bytes: Box<dyn Read> =
            if is_gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
        let mut rest: Box<dyn Read> = Box::new(
            DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(bytes),
        );
        let mut head = Vec::new();
        rest.by_ref().take(HEAD_BYTES as u64).read_to_end(&mut head)?;
        if head.contains(&b'\r')
            && !head.trim_ascii_end().contains(&b'\n')
            && !head.ends_with(b"\r\n")
        {
            replace_returns(&mut head);
            rest = Box::new(BareReturns(rest));
        }
        Ok(Self { head, rest })
    }

    /// Whether the head may stop in the middle of a line.
    pub fn is_cut(&self) -> bool {
        self.head.len() == HEAD_BYTES
    }

    /// Everything from this byte of the head on.
    pub fn stream_from(mut self, start: usize) -> Stream {
        let bytes = Cursor::new(self.head.split_off(start)).chain(self.rest).chain(&b"\n"[..]);
        BufReader::with_capacity(1 << 16, Box::new(bytes))
    }
}

/// Text whose lines end in `\r` alone.
struct BareReturns(Box<dyn Read>);

impl Read for BareReturns {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&count| replace_returns(&mut buffer[..count]))
    }
}

fn replace_returns(bytes: &mut [u8]) {
    bytes.iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b'\n');
}
