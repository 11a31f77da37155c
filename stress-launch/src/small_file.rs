//! Reads a file of the user's whole, up to a limit.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

/// It reads no further than the limit, since a pipe or a device may never end.
pub fn read(path: &Path, max_mib: u64) -> io::Result<Vec<u8>> {
    let (mut bytes, max_bytes) = (Vec::new(), max_mib << 20);
    if File::open(path)?.take(max_bytes + 1).read_to_end(&mut bytes)? as u64 > max_bytes {
        return Err(io::Error::other(format!("it is over the limit of {max_mib} MiB")));
    }
    Ok(bytes)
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
