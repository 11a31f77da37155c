use std::io::Write;

use proptest::prelude::*;

use super::*;

/// Each request's milliseconds and model.
fn read(bytes: impl AsRef<[u8]>) -> Result<Vec<(u64, Option<u32>)>, String> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes.as_ref()).unwrap();
    let events = Trace::read(file.path(), 7).map_err(|error| error.to_string())?.events;
    Ok(events
        .take(100_000)
        .map(|(seconds, model)| ((1e3 * seconds).round() as u64, model))
        .collect())
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let clean = "timestamp,model\n0,a\n0.25,b\n61.5,a\n";
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    gzip.write_all(clean.as_bytes()).unwrap();
    let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        clean,
        "\u{feff}TimeStamp,MODEL\r\n0,a\r\n\r\n0.25,b\r\n61.5,\"a\"",
        "timestamp,model\r0,a\r0.25,b\r61.5,a\r",
        "Requests; Monday\n;\n\nModel; Time (s)\nb;0,25\n;\na;61,500\na;0\n",
        "id\tmodel\ttimestamp_ms\n1\ta\t1000\n2\tb\t1250\nid\tmodel\ttimestamp_ms\n3\ta\t62500\n",
        "timestamp,model,prompt\n1700000000,a,\"two,\nlines\"\n1700000000.25,b,\n1700000061.5,a,x,,\n",
        "ts,model\n1700000000000,a\n1700000000250,b\n1700000061500,a\n",
        "ts,model\n1700000000000000000,a\n1700000000250000000,b\n1700000061500000000,a\n",
        "TIMESTAMP,model\n2023-12-31 23:59:00.0000000,a\n2023/12/31 23:59:00.25,b\n2024-01-01T00:00:01.5,a\n",
        "time,model\n2024-01-01T00:00:00Z,a\n2024-01-01 01:00:00.25 +0100,b\n2023-12-31T19:01:01.5-05:00,a\n",
    ];
    for bytes in texts.map(Vec::from).into_iter().chain([gzip.finish().unwrap(), utf16]) {
        let expected = vec![(0, Some(0)), (250, Some(1)), (61_500, Some(0))];
        assert_eq!(read(&bytes), Ok(expected), "{}", String::from_utf8_lossy(&bytes));
    }
    for text in ["3\n3.5\n", "timestamp\r\n3\r\n3,5\r\n", "timestamp,model\n3,\n3.5\n"] {
        assert_eq!(read(text), Ok(vec![(0, None), (500, None)]), "{text}");
    }
}

#[test]
fn a_bad_or_ambiguous_file_is_refused_with_its_line_and_cause() {
    for (text, expected) in [
        ("\n", "it is empty"),
        ("timestamp\n", "no requests"),
        ("\nwhen,what\n1,a\n", "line 2: \"when,what\" is no header"),
        ("date,time\n", "line 1: both \"date\" and \"time\""),
        (
            "title\r\ntimestamp\r\n1\r\n\r\nsoon\u{1b}\r\n",
            "line 5: the timestamp \"soon\\u{1b}\" is neither",
        ),
        ("timestamp\n\n1\nNaN", "line 4: the timestamp \"NaN\""),
        ("timestamp,model\n1,a\n,b\n", "line 3: the timestamp \"\" is empty"),
        ("timestamp\n01/02/2024 10:00:00\n", "the order of day and month"),
        (
            "timestamp\n2024-02-30 10:00:00\n",
            "line 2: the timestamp \"2024-02-30 10:00:00\" is neither a valid",
        ),
        ("timestamp\n2024-01-01 10:00Z\n2024-01-01 10:00\n", "without a time zone, but the first"),
        (
            "timestamp\n1700000000\n1700000000500\n",
            "is in epoch milliseconds, but the first is in epoch seconds",
        ),
        ("timestamp\n1.70016E+09\n", "has lost its last digits"),
        ("timestamp\n20231116181703\n", "is no epoch time"),
        (
            "timestamp\n45246.76\n45246.77\n",
            "line 2: \"45246.76\" could be seconds or a spreadsheet's date",
        ),
        ("timestamp;model\n5;a\n1,250;a\n", "line 3: the comma in \"1,250\""),
        ("timestamp,model\n1,a\n1,5,a\n", "line 3: it has 3 cells, and the header has 2"),
        ("timestamp,prompt\n1,a\n2,\"b\n3,c\n", "line 3: a quote is never closed"),
        ("HashFunction,998,999,\"1,000\"\n", "line 1: the column \"1,000\" is not"),
        ("HashFunction,n/a,2,3\n", "line 1: the column \"n/a\" is not"),
        ("HashFunction,1,2,4\n", "line 1: minute 4 follows minute 2"),
        ("HashFunction,1,2\nf,1,2\ng,1,-2\n", "line 3: the count \"-2\" for minute 2"),
        ("HashFunction,1,2\nf,1\n", "line 2: minute 2 has no count"),
    ] {
        let problem = read(text).unwrap_err();
        assert!(problem.contains(expected), "{text:?} gave: {problem}");
    }
}

#[test]
fn every_count_is_replayed_within_its_minute() {
    let events =
        read("HashApp;HashFunction;1;2;3\r\na;f;2;0;3000\r\na;g;0;0;255\r\nb;h;1.0;0;254\r\n")
            .unwrap();
    assert!(events.is_sorted_by_key(|event| event.0));
    let count = |from: u64, until: u64, function| {
        let is_counted = |event: &&(u64, _)| {
            (1000 * from..=1000 * until).contains(&event.0) && event.1 == Some(function)
        };
        events.iter().filter(is_counted).count()
    };
    assert_eq!([0, 1, 2].map(|function| count(0, 60, function)), [2, 0, 1]);
    assert_eq!([0, 1, 2].map(|function| count(120, 180, function)), [3000, 255, 254]);
    assert!((1400..1600).contains(&count(120, 150, 0)) && (100..155).contains(&count(120, 150, 1)));
}

proptest! {
    #[test]
    fn no_file_causes_a_panic(text in "(timestamp|model|f,1,2|[0-9]{1,4}|2024-01-01|[,;\t\"\r\n.:eé -]){0,30}") {
        if let Ok(events) = read(&text) {
            prop_assert!(!events.is_empty() && events.is_sorted_by_key(|event| event.0));
        }
    }
}
