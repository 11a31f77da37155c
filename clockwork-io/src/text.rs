//! The one place where a user's file becomes text.

use std::{
    borrow::Cow,
    fs::File,
    io::{self, Read},
    path::Path,
};

/// UTF-8, or what a byte-order mark says. Bytes that are not text become U+FFFD.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// Reads a file whole, and no further than the limit, since a pipe or a device may never end.
pub fn read(path: &Path, max_mib: u64) -> io::Result<String> {
    let (mut bytes, max_bytes) = (Vec::new(), max_mib << 20);
    if File::open(path)?.take(max_bytes + 1).read_to_end(&mut bytes)? as u64 > max_bytes {
        return Err(io::Error::other(format!("it is over the limit of {max_mib} MiB")));
    }
    Ok(decode(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_itself_is_allowed_and_an_endless_file_is_not() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(1 << 20).unwrap();
        assert_eq!(read(file.path(), 1).unwrap().len(), 1 << 20);
        let error = read(Path::new("/dev/zero"), 1).unwrap_err();
        assert_eq!(error.to_string(), "it is over the limit of 1 MiB");
    }
}
