//! Splits a body into server-sent events. The standard has a reader skip a line that is no field,
//! and sets no limit. But such a line is how a proxy says that its server has died.

pub(super) const MAX_EVENT_BYTES: usize = 1 << 20;

#[derive(Debug, PartialEq)]
pub(super) enum Event<'a> {
    Data(&'a [u8]),
    Error(&'a [u8]),
    /// A line that is no part of any event.
    Stray(&'a [u8]),
    TooLong,
}

#[derive(Default)]
pub(super) struct Events {
    /// The start of a line whose end has yet to come.
    line: Vec<u8>,
    data: Vec<u8>,
    is_error: bool,
    is_after_return: bool,
}

impl Events {
    /// Stops at the first error of `each`.
    pub fn feed<E>(
        &mut self,
        mut bytes: &[u8],
        each: &mut impl FnMut(Event<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        while !bytes.is_empty() {
            if std::mem::take(&mut self.is_after_return) && bytes[0] == b'\n' {
                bytes = &bytes[1..];
                continue;
            }
            let end = bytes.iter().position(|&byte| byte == b'\n' || byte == b'\r');
            let piece = &bytes[..end.unwrap_or(bytes.len())];
            if self.line.len() + self.data.len() + piece.len() > MAX_EVENT_BYTES {
                return each(Event::TooLong);
            }
            let Some(end) = end else {
                self.line.extend_from_slice(piece);
                break;
            };
            if self.line.is_empty() {
                self.end_line(piece, each)?;
            } else {
                let mut whole = std::mem::take(&mut self.line);
                whole.extend_from_slice(piece);
                self.end_line(&whole, each)?;
            }
            (self.is_after_return, bytes) = (bytes[end] == b'\r', &bytes[end + 1..]);
        }
        Ok(())
    }

    /// The body has ended, so what is left is all that there is.
    pub fn finish<E>(
        &mut self,
        each: &mut impl FnMut(Event<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.feed(b"\n\n", each)
    }

    fn end_line<E>(
        &mut self,
        line: &[u8],
        each: &mut impl FnMut(Event<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        if line.trim_ascii().is_empty() {
            let outcome = match (std::mem::take(&mut self.is_error), self.data.trim_ascii()) {
                (true, data) => each(Event::Error(data)),
                (false, []) => Ok(()),
                (false, data) => each(Event::Data(data)),
            };
            self.data.clear();
            return outcome;
        }
        let colon = line.iter().position(|&byte| byte == b':');
        match colon.map(|at| (&line[..at], &line[at + 1..])) {
            Some((b"data", value)) => {
                self.data.extend_from_slice(value);
                self.data.push(b'\n');
            }
            Some((b"event", name)) => self.is_error = name.trim_ascii() == b"error",
            // As older llama.cpps have it.
            Some((b"error", value)) => return each(Event::Error(value)),
            Some((b"" | b"id" | b"retry", _)) => {}
            _ => return each(Event::Stray(line)),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(body: &str, piece: usize) -> Vec<String> {
        let (mut events, mut seen) = (Events::default(), Vec::new());
        let mut each = |event: Event<'_>| {
            let (kind, bytes) = match event {
                Event::Data(bytes) => ("data", bytes),
                Event::Error(bytes) => ("error", bytes),
                Event::Stray(bytes) => ("stray", bytes),
                Event::TooLong => return Err("too long".to_owned()),
            };
            seen.push(format!("{kind} {}", str::from_utf8(bytes).unwrap()));
            Ok(())
        };
        let fed = body.as_bytes().chunks(piece).try_for_each(|bytes| events.feed(bytes, &mut each));
        let refusal = fed.and_then(|()| events.finish(&mut each)).err();
        seen.extend(refusal);
        seen
    }

    #[test]
    fn events_are_the_same_however_lines_end_and_bytes_arrive() {
        let body = ": ping\n\nid: 1\ndata: é\n\ndata:a\ndata:b\n\nevent: error\ndata: x\n\nBad Gateway\ndata: z";
        for end in ["\n", "\r\n", "\r"] {
            for piece in 1..20 {
                let expected = ["data é", "data a\nb", "error x", "stray Bad Gateway", "data z"];
                assert_eq!(read(&body.replace('\n', end), piece), expected, "{end:?} {piece}");
            }
        }
    }

    #[test]
    fn neither_a_line_nor_an_event_may_go_on_for_ever() {
        for part in ["x", "data: x\n"] {
            assert_eq!(read(&part.repeat(MAX_EVENT_BYTES + 1), 4096), ["too long"]);
        }
    }
}
