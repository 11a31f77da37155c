use std::io;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// For standard streams, output files and the runtime's own descriptors.
const SPARE: u64 = 64;

/// Makes sure that the process may open `count` more files, raising its soft limit if it must.
pub fn reserve_open_files(count: usize) -> io::Result<()> {
    let open = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
    let needed = (open + count) as u64 + SPARE;
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    if needed > hard {
        return Err(io::Error::other(format!(
            "{needed} open files are needed and the hard limit is {hard}: raise it with \
             `ulimit -Hn {needed}` as root, `nofile` in /etc/security/limits.conf or systemd's \
             LimitNOFILE, or use fewer workers"
        )));
    }
    if needed > soft {
        // Room for what other threads have reserved and not yet opened.
        setrlimit(Resource::RLIMIT_NOFILE, hard.min(needed * 4), hard)?;
    }
    Ok(())
}
