//! Slurm's host ranges, such as `rack[1-2]-gpu[01-32,40]`.

use crate::Failure;

/// Splits at separators that are outside brackets.
pub fn split<'a>(list: &'a str, separators: &'a [char]) -> impl Iterator<Item = &'a str> {
    let mut is_inside = false;
    list.split(move |c| {
        is_inside = c == '[' || (is_inside && c != ']');
        !is_inside && separators.contains(&c)
    })
}

/// Every name that `pattern` stands for, or `None` if they are more than `most`.
pub fn expand(pattern: &str, most: usize) -> Result<Option<Vec<String>>, Failure> {
    let bad = |problem| Failure::bad_input(format!("{pattern:?} is not a range: {problem}"));
    let (mut names, mut rest) = (vec![String::new()], pattern);
    while let Some((before, opened)) = rest.split_once('[') {
        let (inside, after) = opened.split_once(']').ok_or_else(|| bad("a ] is missing"))?;
        let mut longer = Vec::new();
        for name in &names {
            // The brackets of an IPv6 address stay.
            if inside.contains(':') {
                longer.push(format!("{name}{before}[{inside}]"));
                continue;
            }
            for run in inside.split(',') {
                let (low, high) = run.split_once('-').unwrap_or((run, run));
                let (width, ends) = (low.trim().len(), number(low).zip(number(high)));
                let (low, high) = ends.ok_or_else(|| bad("write one like gpu[01-32,40]"))?;
                if low > high {
                    return Err(bad("it counts down"));
                }
                if high - low >= most.saturating_sub(longer.len()) as u64 {
                    return Ok(None);
                }
                longer.extend((low..=high).map(|it| format!("{name}{before}{it:0width$}")));
            }
        }
        (names, rest) = (longer, after);
    }
    Ok((names.len() <= most).then(|| names.into_iter().map(|name| name + rest).collect()))
}

fn number(text: &str) -> Option<u64> {
    Some(text.trim()).filter(|it| it.bytes().all(|byte| byte.is_ascii_digit()))?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_expand_as_slurms_do() {
        for (pattern, names) in [
            ("gpu", "gpu"),
            ("gpu[08-10,40]:9", "gpu08:9 gpu09:9 gpu10:9 gpu40:9"),
            ("n[9-11,007]", "n9 n10 n11 n007"),
            ("r[1-2]-n[1,3].lab", "r1-n1.lab r1-n3.lab r2-n1.lab r2-n3.lab"),
            ("[::1]:[80-81]", "[::1]:80 [::1]:81"),
            ("http://10.0.0.[1-2]:8000", "http://10.0.0.1:8000 http://10.0.0.2:8000"),
        ] {
            assert_eq!(expand(pattern, 4).unwrap().unwrap().join(" "), names);
        }
        assert_eq!(Vec::from_iter(split("a[1,2],b;c", &[','])), ["a[1,2]", "b;c"]);
    }

    #[test]
    fn a_range_that_is_wrong_or_too_large_is_not_expanded() {
        for pattern in ["a[", "a[]", "a[1,]", "a[2-1]", "a[x]", "a[+1]", "a[1-2-3]", "a[[1]]"] {
            assert!(expand(pattern, 9).unwrap_err().message.contains("not a range"), "{pattern}");
        }
        for pattern in ["a[1-10]", "a[1-5][1-2]", "a[0-18446744073709551615]"] {
            assert_eq!(expand(pattern, 9).unwrap(), None);
        }
    }
}
