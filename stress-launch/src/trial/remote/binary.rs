//! Gets this program onto a node that has only a shell.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
};

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;

use super::{MARK, WANTS_PROGRAM};
use crate::Failure;

/// It is this program even after a new one has taken its path.
const OWN: &str = "/proc/self/exe";

#[derive(Debug, Serialize, Deserialize)]
pub struct Binary {
    /// Names the copy, so that a node keeps one of each build and is sent it only once.
    digest: String,
    bytes: u64,
}

impl Binary {
    pub fn own() -> Result<Self, Failure> {
        let cannot = |error| Failure::could_not_start(format!("cannot read this program: {error}"));
        let mut file = BufReader::with_capacity(1 << 16, File::open(OWN).map_err(cannot)?);
        let (mut hasher, mut bytes) = (XxHash3_128::new(), 0);
        while let chunk @ [_, ..] = file.fill_buf().map_err(cannot)? {
            let length = chunk.len();
            hasher.write(chunk);
            file.consume(length);
            bytes += length as u64;
        }
        Ok(Self { digest: format!("{:032x}", hasher.finish_128()), bytes })
    }

    pub fn open(&self) -> io::Result<File> {
        let file = File::open(OWN)?;
        match file.metadata()?.len() == self.bytes {
            true => Ok(file),
            false => Err(io::Error::other("this program was replaced after the trial began")),
        }
    }

    /// Runs the node's copy, from the first folder that is the user's own and allows programs.
    ///
    /// Nodes may share that folder, so a copy appears whole, and never replaces one that may be
    /// running. The script is one line with no `'`, `\` or `!`, which login shells disagree on.
    pub fn script(&self) -> String {
        let Self { digest, bytes } = self;
        let script = format!(
            r#"part=; tidy() {{ rm -f "$part"; }}; trap tidy EXIT; trap exit HUP PIPE TERM;
            for folder in "${{XDG_CACHE_HOME:-$HOME/.cache}}/stressctl" "${{TMPDIR:-/tmp}}/stressctl-$(id -u)"; do
                mkdir -p -m 700 "$folder" 2>/dev/null;
                if [ -h "$folder" ]; then continue; fi;
                [ -O "$folder" ] || continue;
                copy="$folder/stressctl-{digest}";
                [ -x "$copy" ] && exec "$copy" trial-node;
                part=$(mktemp "$folder/part.XXXXXX") && chmod 700 "$part" && [ -x "$part" ] || {{ tidy; continue; }};
                echo "{MARK}{WANTS_PROGRAM}";
                head -c {bytes} >"$part" || exit 1;
                [ $(wc -c <"$part") -eq {bytes} ] || exit 1;
                ln "$part" "$copy" 2>/dev/null || [ -x "$copy" ] || mv "$part" "$copy";
                tidy; exec "$copy" trial-node;
            done;
            echo "neither ~/.cache nor /tmp can hold a program"; exit 1"#
        );
        script.lines().map(str::trim).collect::<Vec<_>>().join(" ")
    }
}

/// Explains a node's last words, if they are its loader's refusal of a program from a newer system.
pub fn too_old_a_glibc(words: &str) -> Option<String> {
    let (version, _) = words.split_once("version `GLIBC_")?.1.split_once("' not found")?;
    Some(format!(
        "could not start: the node's glibc lacks version {version}, which this build needs; \
         scripts/build-portable.sh, in stressctl's source, builds one for glibc 2.17 or later"
    ))
}

#[cfg(test)]
mod tests {
    use std::{fs, io::Write, process::Command};

    use super::*;

    const PROGRAM: &str = "#!/bin/sh\necho ran as $1\n";

    #[test]
    fn only_too_old_a_glibc_points_to_the_portable_build() {
        let refusal = "/tmp/stressctl-0/stressctl-d: /lib64/libc.so.6: version `GLIBC_2.34' not \
                       found (required by /tmp/stressctl-0/stressctl-d)";
        let advice = too_old_a_glibc(refusal).unwrap();
        assert!(advice.contains("version 2.34,") && advice.contains("scripts/build-portable.sh"));
        assert_eq!(too_old_a_glibc("sh: mktemp: not found"), None);
    }

    #[test]
    fn a_whole_copy_is_kept_and_a_part_is_not() {
        let home = tempfile::tempdir().unwrap();
        let script = Binary { digest: "d".into(), bytes: PROGRAM.len() as u64 }.script();
        assert!(!script.contains(['\'', '\\', '!', '\n']));
        let run = |sent: &str| {
            let (input, mut sender) = io::pipe().unwrap();
            sender.write_all(sent.as_bytes()).map(|()| drop(sender)).unwrap();
            let mut shell = Command::new("sh");
            shell.args(["-c", &script]).env("XDG_CACHE_HOME", home.path().join("a b")).stdin(input);
            let printed = String::from_utf8(shell.output().unwrap().stdout).unwrap();
            let kept = fs::read_dir(home.path().join("a b/stressctl")).unwrap().count();
            (printed.contains(WANTS_PROGRAM), printed.contains("ran as trial-node"), kept)
        };
        assert_eq!(run(&PROGRAM[..20]), (true, false, 0));
        assert_eq!(run(PROGRAM), (true, true, 1));
        assert_eq!(run(""), (false, true, 1));
    }
}
