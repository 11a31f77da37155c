//! Works out what the times of an answer's chunks say of the times of its tokens.

use std::time::Duration;

use super::{chunks::Chunks, sequence::Sequence};
use crate::types::{Gap, Stream, Time};

/// Chunks that are closer than this came together, since no model makes tokens so fast.
const TOGETHER_NS: u64 = 200_000;
/// Speculative decoding gives fewer tokens than this at a time, and a proxy's buffer more.
const BUFFERED_TOKENS: u32 = 8;
/// Chunks of many tokens each can be timed once there are this many.
const LEAST_ARRIVALS: u32 = 4;

/// Once the stream has ended. Of several choices, the one whose tokens ended last is timed.
pub(super) fn take_stream(chunks: &mut Chunks) -> Option<Stream> {
    let filled = chunks.total(Sequence::filled);
    let tokens = chunks.counted().output.unwrap_or(filled);
    let reasoning = chunks.usage.reasoning().unwrap_or(0) / chunks.sequences.len() as u32;
    let last = chunks.sequences.iter_mut().max_by_key(|it| Some(it.stream.as_ref()?.last))?;
    let mut stream = last.stream.take()?;
    let own = (u64::from(tokens) * u64::from(last.filled()) / u64::from(filled)) as u32;
    let (hidden, finished) = (last.hidden_at_the_start(reasoning), last.finished?);
    let keep_alives = (last.count.saturating_sub(own) as usize).min(last.blanks.len());
    leave_out(&mut stream, &last.blanks[last.blanks.len() - keep_alives..]);
    settle(&mut stream, own, hidden, finished);
    stream.untimed_tokens = stream.untimed_tokens.saturating_add(tokens - own);
    Some(stream)
}

/// Up to `hidden` of its `tokens` were made before its first chunk, and its `finish_reason` came at
/// `finished`.
fn settle(stream: &mut Stream, tokens: u32, hidden: u32, finished: Time) {
    let seen = stream.gaps.len() as u32 + 1;
    let unseen = tokens.saturating_sub(seen);
    let hidden = hidden.min(unseen);
    // Some servers send no chunk for a token without text, and then only the finish shows its time.
    let (tail, usual) = (finished - stream.last, (stream.last - stream.first) / (seen - 1).max(1));
    if unseen > hidden && tail > 2 * usual {
        stream.gaps.push(Gap::new(tail, false));
        stream.last = finished;
    }

    let is_together = |gap: &&Gap| gap.ns() < TOGETHER_NS;
    let with_first = stream.gaps.iter().take_while(is_together).count() as u32;
    let arrivals = 1 + stream.gaps.iter().filter(|gap| !is_together(gap)).count() as u32;
    let shown = tokens - hidden;
    stream.untimed_tokens = hidden + with_first;
    stream.is_unmeasured = (stream.last - stream.first)
        < Duration::from_nanos(TOGETHER_NS) * shown.saturating_sub(1)
        || seen / arrivals >= BUFFERED_TOKENS
        || (arrivals < LEAST_ARRIVALS && shown / arrivals >= BUFFERED_TOKENS);
}

/// Joins the gaps on both sides of the chunks at these places, which are in order and over 0.
fn leave_out(stream: &mut Stream, places: &[u32]) {
    if places.is_empty() {
        return;
    }
    let (mut kept, mut ns, mut is_beside_move) = (Vec::new(), 0, false);
    for (gap, place) in stream.gaps.iter().zip(1..) {
        (ns, is_beside_move) = (ns + gap.ns(), is_beside_move || gap.is_beside_move());
        if places.binary_search(&place).is_err() {
            kept.push(Gap::new(Duration::from_nanos(ns), is_beside_move));
            (ns, is_beside_move) = (0, false);
        }
    }
    (stream.gaps, stream.last) = (kept, (stream.last - Duration::from_nanos(ns)).max(stream.first));
}

#[cfg(test)]
mod tests {
    use super::{super::events::Event, *};
    use crate::types::Answered;

    /// TPOT and the longest gap in ms, for runs of chunks given as a count, a text and the µs before
    /// each. The finish comes `tail_ms` after the last.
    fn timed(runs: &[(usize, &str, u64)], tail_ms: u64, usage: &str) -> Option<(f64, u64)> {
        let (mut chunks, mut stream, mut now) =
            (Chunks::new(1, false), Stream::default(), Time::ZERO);
        for (text, micros) in runs.iter().flat_map(|&(count, text, us)| vec![(text, us); count]) {
            now += Duration::from_micros(micros);
            let json = format!(r#"{{"choices": [{{"delta": {{"content": "{text}"}}}}]}}"#);
            chunks.read(Event::Data(json.as_bytes())).unwrap();
            match chunks.sequences[0].count {
                0 | 1 => stream.first = now,
                _ => stream.gaps.push(Gap::new(now - stream.last, false)),
            }
            stream.last = now;
        }
        let json = format!(r#"{{"usage": {{"completion_tokens": {usage}}}}}"#);
        chunks.read(Event::Data(json.as_bytes())).unwrap();
        chunks.sequences[0].stream = Some(stream);
        chunks.sequences[0].finished = Some(now + Duration::from_millis(tail_ms));
        let stream = take_stream(&mut chunks).unwrap();
        let longest = stream.measured_gaps().map(|(_, gap)| gap.ns() / 1_000_000).max();
        let answer = Answered {
            counted: chunks.usage.lengths(),
            stream: Some(stream),
            ..Default::default()
        };
        assert_eq!(answer.time_per_token().is_some(), longest.is_some());
        Some(((answer.time_per_token()?.as_secs_f64() * 1e4).round() / 10.0, longest?))
    }

    #[test]
    fn tokens_without_text_take_their_time_wherever_they_are() {
        let (role, text, blank) = ((1, "", 0), (16, "a", 20_000), (48, "", 20_000));
        assert_eq!(timed(&[role, text, blank], 0, "64"), Some((20.0, 20)));
        assert_eq!(timed(&[role, blank, text], 0, "64"), Some((20.0, 20)));
        assert_eq!(timed(&[role, text, blank, text], 0, "80"), Some((20.0, 20)));
        assert_eq!(timed(&[role, text], 960, "64"), Some((20.0, 960)), "they have no chunks");
        let reasoned = r#"64, "completion_tokens_details": {"reasoning_tokens": 48}"#;
        assert_eq!(timed(&[role, text], 0, reasoned), Some((20.0, 20)));
    }

    #[test]
    fn what_the_server_does_not_count_is_no_token() {
        let (text, keep_alives) = ((16, "a", 20_000), (5, "", 62_000));
        assert_eq!(timed(&[text, keep_alives], 500, "16"), Some((20.0, 20)));
        assert_eq!(timed(&[text, keep_alives, text], 0, "32"), Some((30.0, 330)));
    }

    #[test]
    fn chunks_that_come_together_have_no_times() {
        let buffer = [(1, "a", 400_000), (19, "a", 10)];
        assert_eq!(timed(&[(64, "a", 10)], 0, "64"), None);
        assert_eq!(timed(&[(2, "a", 10)], 0, "2"), None);
        assert_eq!(timed(&[(1, "all of it", 10)], 30, "64"), None);
        assert_eq!(timed(&[(9, "a", 10), (1, "a", 50_000), (54, "a", 10)], 0, "64"), None);
        assert_eq!(timed(&buffer.repeat(10), 0, "200"), None);
    }

    #[test]
    fn a_few_tokens_at_a_time_are_measured() {
        assert_eq!(timed(&[(1, "a", 80_000), (3, "a", 0)].repeat(4), 0, "16"), Some((20.0, 80)));
        assert_eq!(timed(&[(8, "ten tokens", 200_000)], 0, "71"), Some((20.0, 200)));
    }
}
