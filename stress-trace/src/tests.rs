use std::io::Write;

use proptest::prelude::*;

use super::*;

fn open(bytes: impl AsRef<[u8]>, layout: &Layout) -> Result<Trace, String> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes.as_ref()).unwrap();
    Trace::read(file.path(), layout, 7).map_err(|error| error.to_string())
}

/// Each request's milliseconds and model.
fn events(trace: Trace) -> Vec<(u64, Option<u32>)> {
    let in_milliseconds = |(seconds, model): Event| ((1e3 * seconds).round() as u64, model);
    trace.events.take(100_000).map(in_milliseconds).collect()
}

fn read(bytes: impl AsRef<[u8]>) -> Result<Vec<(u64, Option<u32>)>, String> {
    open(bytes, &Layout::default()).map(events)
}

/// From words such as `time=when model=`.
fn layout(words: &str) -> Layout {
    let mut layout = Layout::default();
    for (role, name) in words.split_whitespace().map(|word| word.split_once('=').unwrap()) {
        match role {
            "time" => layout.time.push(name.into()),
            "model" => layout.model.push(name.into()),
            "count" => layout.count = Some(name.into()),
            "duration" => layout.duration = Some(name.into()),
            _ => layout.count_interval = Some(humantime::parse_duration(name).unwrap()),
        }
    }
    layout
}

/// What most of the files here hold, each in its own way.
const THREE: [(u64, Option<u32>); 3] = [(0, Some(0)), (250, Some(1)), (61_500, Some(0))];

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
        assert_eq!(read(&bytes), Ok(THREE.into()), "{}", String::from_utf8_lossy(&bytes));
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
        ("\nwhen,what\n1,a\n", "line 2: no column is known to be the time"),
        ("hello\nworld\n", "line 1: \"hello\" is no header"),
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

#[test]
fn times_are_read_however_they_are_split_spelled_or_titled() {
    let rows = "timestamp,model\n0,a\n0.25,b\n61.5,a\n";
    let titles = [
        "Exported,Date,2024-03-01",
        "Date,2024-03-01\nRows,3",
        "Report,Time,Monday\n,,",
        "Start,Date\n\nTime zone,UTC",
    ];
    let texts = [
        "date,time_of_day,model\n2024-02-29,23:59:00,a\n2024-02-29,23:59:00.25,b\n2024-03-01,0:00:01.5,a\n",
        "Time;Model;Date\n9:00;a;20240301\n9:00:00,25;b;20240301\n9:01:01,5;a;20240301\n",
        "day,time,model\n2024-03-01 00:00:00,11:59:00 AM,a\n2024-03-01 00:00:00,11:59:00.25 AM,b\n2024-03-01 00:00:00,12:00:01.5 PM,a\n",
        "timestamp,model\n2024-03-01 9:59:00,a\n2024/3/1 9:59:00.25,b\n2024.03.01 10:00:01.5,a\n",
        "timestamp,model\n2024-3-1 11:59 PM,a\n2024-3-1 11:59:00.25 pm,b\n2024-3-2 12:00:01.5 AM,a\n",
        "timestamp,model\n2024-3-1 9:00Z,a\n2024-3-1 10:00:00.25 +0100,b\n2024-3-1 9:01:01.5 UTC,a\n",
        "app,func,end_timestamp,duration\nx,b,10.5,0.25\nx,a,40,30\nx,a,71.5,0\n",
        "model,finished_at,latency_ms\na,2024-03-01 09:00:02,2000\nb,2024-03-01 09:00:01,750\na,2024-03-01 09:01:02,500\n",
        "app,func,end_timestamp,duration\ntotal,b,1.25,1\nTotal,a,1,1\nx,a,62.5,1\nTotal,,64.75,3\n",
        "start_timestamp,end_timestamp,duration,model\n0,9,9,a\n0.25,1,0.75,b\n61.5,62,0.5,a\n",
        "send_timestamp,duration,model\n0,9,a\n0.25,1,b\n61.5,3,a\n",
        "timestamp,model,event,x,y\n0,a,start,1,2\n0.25,b,time,1,2\n61.5,a,end,1,2\nTotal,,,3,6\n",
        "timestamp,model,count\n0,a,1\n0.25,b,1\n\u{feff}timestamp,model,count\n61.5,a,1\n",
        "{\"timestamp\":0,\"model\":\"a\"}\r\n\r\n{\"model\":\"\\u0062\",\"timestamp\":\"0.25\",\"x\":[1,{}]}\r\n{\"timestamp\":61.5,\"model\":\"a\"}",
    ];
    for text in
        titles.map(|title| format!("{title}\n{rows}")).into_iter().chain(texts.map(Into::into))
    {
        assert_eq!(read(&text), Ok(THREE.into()), "{text}");
    }
}

#[test]
fn each_request_keeps_its_own_lengths() {
    let arrivals = |text: &str, layout: &Layout| {
        let trace = open(text, layout)?;
        Ok::<_, String>(trace.arrivals(1.0).collect::<Vec<_>>())
    };
    let expected = [(0, 40, 7), (1500, 900, 1)].map(|(ms, prompt, output)| {
        Arrival::after(Duration::from_millis(ms)).prompt_tokens(prompt).output_tokens(output)
    });
    let no_model =
        Layout { model: vec![String::new()], text: Some(String::new()), ..Default::default() };
    for text in [
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:00:01.5,900,1\n2023-11-16 18:00:00,40,7",
        "Timestamp,Model,Request tokens,Response tokens,Total tokens\n5,a,40,7,47\n6.5,a,900,0,900",
        r#"{"timestamp": 0, "input_length": 40, "output_length": 7, "hash_ids": [1]}
           {"timestamp": 1500, "input_length": 900, "output_length": 1, "hash_ids": [1, 2]}"#,
    ] {
        assert_eq!(arrivals(text, &no_model), Ok(expected.into()), "{text}");
    }
    let named = Layout { prompt: Some("p".into()), output: Some("o".into()), ..Default::default() };
    assert_eq!(arrivals("time,o,p\n0,7,40\n1.5,1,900", &named), Ok(expected.into()));
    for (text, cause) in
        [("time,o,p\n0,-7,4", "line 2: the length"), ("time,o,p,count\n0,7,4,2", "no one length")]
    {
        assert!(arrivals(text, &named).unwrap_err().contains(cause), "{text}");
    }
}

#[test]
fn prompts_come_from_their_text_or_from_blocks_whose_size_the_lengths_show() {
    let prompts = |text: &str| open(text, &Layout::default()).map(|trace| trace.prompts);
    let blocks = |ids: &[u64], tokens| TracePrompt::Blocks { ids: ids.into(), tokens };
    for (length, size) in [(513, 512), (1024, 512), (17, 16), (9000, 512)] {
        let line = format!(r#"{{"timestamp": 0, "input_length": {length}, "hash_ids": [7, 8]}}"#);
        assert_eq!(prompts(&line), Ok(vec![blocks(&[7, 8], size)]));
    }
    assert_eq!(prompts("time,prompt\n0,\"a, b\"\n1,"), Ok(vec![TracePrompt::Text("a, b".into())]));
    assert_eq!(prompts("time,prompt\n0,300"), Ok(vec![]));
    let list = r#"[{"role": "user", "content": "a"}]"#;
    let line = format!(r#"{{"timestamp": 0, "messages": {list}}}"#);
    assert_eq!(prompts(&line), Ok(vec![TracePrompt::Messages(list.into())]));
    for (key, cause) in [("messages", "has a role"), ("hash_ids", "no list of whole numbers")] {
        let line = format!(r#"{{"timestamp": 0, "{key}": ["a"]}}"#);
        assert!(prompts(&line).unwrap_err().contains(cause), "{key}");
    }
}

#[test]
fn laps_keep_the_traces_shape_at_another_rate_and_never_reuse_a_prompts_number() {
    let laps = |text: &str| Laps::new(open(text, &Layout::default()).unwrap(), 3);
    assert!(laps("time\n5\n5").is_err());
    let laps = laps("time,prompt\n0,a\n1,b\n4,c").unwrap();
    assert_eq!(laps.per_second(), 0.5);
    let arrival = |(ms, number)| Arrival::after(Duration::from_millis(ms)).prompt(number);
    let expected = [(0, 0), (500, 1), (2000, 2), (3000, 3)].map(arrival);
    assert_eq!(Vec::from_iter(laps.arrivals(1.0).take(4)), expected);
    assert_eq!(laps.arrivals(1.0).next(), Some(arrival((0, 6))));
}

#[test]
fn flags_name_columns_and_overrule_guesses() {
    for (flags, text) in [
        (
            "time=GMT_create model=svc",
            "Exported,Date,2024-03-01\ngmt_create,svc,model\n0,a,x\n0.25,b,x\n61.5,a,x\n",
        ),
        ("time=timestamp:ms count=", "timestamp,model,count\n0,a,9\n250,b,9\n61500,a,many\n"),
        ("time=wait_ms", "wait_ms,model\n0,a\n250,b\n61500,a\n"),
        ("time=t:ms", "t:ms,t,model\n0,1,a\n250,1,b\n61500,1,a\n"),
        (
            "time=d time=t",
            "d,e,t,model\n2024-03-01,2024-03-02,9:00,a\n2024-03-01,,9:00:00.25,b\n2024-03-01,,9:01:01.5,a\n",
        ),
        ("duration=took:ms", "timestamp,took,model\n1,1000,a\n0.5,250,b\n62,500,a\n"),
        ("duration=", "end_timestamp,duration,model\n0,5,a\n0.25,1,b\n61.5,9,a\n"),
        ("model=app model=func", "ts,app,func\n0,a,f\n0.25,b,f\n61.5,a,f\n"),
        (
            "time=at model=request.model",
            "{\"at\":0,\"request\":{\"model\":\"a\"}}\n{\"at\":0.25,\"request\":{\"model\":\"b\"}}\n{\"at\":61.5,\"request\":{\"model\":\"a\"}}\n",
        ),
    ] {
        assert_eq!(open(text, &layout(flags)).map(events), Ok(THREE.into()), "{flags}");
    }
    let minutes = open("minute,count\n0,3\n2,4\n1,0\n", &layout("time=minute")).unwrap();
    assert_eq!((minutes.requests, minutes.seconds), (7, 180.0));
    let unnamed = open("timestamp,model\n1,a\n", &layout("model=")).unwrap();
    assert!(unnamed.understood.join("; ").contains("no column of models (--model-column)"));
    assert_eq!(events(unnamed), [(0, None)]);
    let named = open("name,1,2\nz,1,0\ny,0,1\nz,0,0\n", &layout("model=name")).unwrap();
    assert_eq!(named.model_names, ["y", "z"]);
    assert_eq!(events(named).iter().map(|event| event.1).collect::<Vec<_>>(), [Some(1), Some(0)]);
}

#[test]
fn a_doubtful_column_is_refused_with_the_flag_that_settles_it() {
    for (flags, text, expected) in [
        (
            "",
            "Exported,Date,2024-03-01\ngmt_create,svc,a,b\n0,x,1,2\n",
            "line 2: no column is known to be the time; name it with --time-column, and the model's with --model-column. The columns are \"gmt_create\", \"svc\", \"a\", \"b\"",
        ),
        ("", "when,svc,n\n0,x,1\n1,y,5\n", "line 1: no column is known to be the time"),
        ("", "{\"at\":1,\"a\":{\"\\u001b\":2}}\n", "The columns are \"at\", \"a.\\u{1b}\""),
        (
            "time=at",
            "timestamp,model\n1,a\n",
            "--time-column \"at\" names no column. The columns are \"timestamp\"",
        ),
        ("model=svc", "timestamp,model\n1,a\n", "--model-column \"svc\" names no column"),
        ("time=a time=b time=c", "a,b,c\n1,2,3\n", "twice at most"),
        ("interval=1s", "timestamp\n1\n", "needs a column of counts"),
        ("count=f", "f,1,2\ng,3,4\n", "only --model-column applies"),
        ("", "end_timestamp,model\n1,a\n", "\"end_timestamp\" is when requests ended"),
        ("", "end_time,duration\n2024-03-01 09:00,5\n", "line 2: \"duration\" has no unit"),
        ("", "end_time,duration\n1,5\n2,-1\n", "line 3: the duration \"-1\""),
        ("", "date,hour\n20240301,9\n20240301,10\n", "\"date\" has days with no time"),
        ("", "timestamp,count\n1,\"1,200\"\n", "in plain digits"),
        ("", "timestamp,count\n1,2.5e0\n", "the count \"2.5e0\""),
        ("", "date,hour\n2024-03-01,9\n2024-03-01,10\n", "\"date\" has days with no time"),
        ("", "date,time\n2024-03-01,9:00\n2024-03-01,\n", "line 3: \"\" is no time of day"),
        ("", "date,time\n1/3/2024,9:00\n", "the order of day and month"),
        ("", "time\n9:00:00\n", "a time of day with no date"),
        ("", "time\n2024-03-01 13:00 PM\n", "is neither a valid"),
        ("", "timestamp,count\n1,2\n2,2.5\n", "line 3: the count \"2.5\""),
        ("", "{\"ts\":1}\n\n{\"ts\":2\n", "line 3: each line must be one JSON object"),
        ("", "{\"ts\":1}\n{\"model\":\"a\"}\n", "line 2: the timestamp \"\" is empty"),
        ("", "{\"ts\":1,\"ts\":2}\n", "the key \"ts\" has two values"),
        ("", "[\n  {\"timestamp\": 1},\n  {\"timestamp\": 2}\n]\n", "it is one JSON array"),
    ] {
        let problem = open(text, &layout(flags)).map(events).unwrap_err();
        assert!(problem.contains(expected), "{text:?} gave: {problem}");
    }
}

#[test]
fn a_rows_count_is_spread_over_its_interval() {
    let text = "timestamp,model,count\n0,a,300\n180,a,3e+02\n60,b,300\n60,Total,300\n";
    let within = |flags: &str, from: u64, until: u64| {
        let trace = open(text, &layout(flags)).unwrap();
        assert_eq!(trace.requests, 900);
        let events = events(trace);
        assert!(events.len() == 900 && events.is_sorted_by_key(|event| event.0));
        let is_within = |event: &&(u64, _)| (1000 * from..=1000 * until).contains(&event.0);
        [0, 1].map(|model| events.iter().filter(is_within).filter(|it| it.1 == Some(model)).count())
    };
    assert_eq!(
        [0, 60, 120, 180].map(|from| within("", from, from + 60)),
        [[300, 0], [0, 300], [0, 0], [300, 0]]
    );
    assert!((120..180).contains(&within("", 0, 30)[0]));
    assert_eq!(within("interval=0s", 60, 60), [0, 300]);
    assert!(within("interval=2m", 60, 120).iter().all(|count| (120..180).contains(count)));
    assert_eq!(open(text, &layout("")).unwrap().seconds, 240.0);
}

#[test]
fn totals_are_left_out_and_functions_that_resemble_them_are_not() {
    for (last_rows, requests, said) in [
        ("Grand Total,,4,302", 306, "the total on line 4 left out"),
        (",TOTAL:,9,9", 306, "the total on line 4 left out"),
        ("a Total,,4,302\nGrand Total,,4,302", 306, "2 rows of totals left out"),
        (",,4,302", 306, "the total on line 4 left out"),
        ("Summe,,4,302", 306, "the total on line 4 left out"),
        ("sum,all,302,4", 612, "\"func\""),
        ("shop,total,1,1", 308, "\"func\""),
        ("b,h,4,302", 612, "line 4 is the sum of the rows above, and is replayed too"),
    ] {
        let trace =
            open(format!("app,func,1,2\na,f,1,2\na,g,3,300\n{last_rows}\n"), &layout("")).unwrap();
        assert!(trace.understood.last().unwrap().contains(said), "{:?}", trace.understood);
        assert_eq!(
            (trace.requests, events(trace).len() as u64),
            (requests, requests),
            "{last_rows}"
        );
    }
    for title in ["Exported,Date,2024-03-01", "Exported,Date,Monday"] {
        assert_eq!(read(format!("{title}\nHashFunction,1,2\n7f,3,4\n")).unwrap().len(), 7);
    }
}

#[test]
fn a_key_that_first_comes_late_is_said_to_be_left_out() {
    let early = format!("{{\"ts\":1,\"answer\":\"{}\"}}\n", "x".repeat(2 << 20));
    let trace = open(early + "{\"ts\":2,\"model\":\"a\"}\n", &layout("")).unwrap();
    assert_eq!(trace.understood.last().unwrap(), "columns left out: \"answer\", \"model\"");
}

#[test]
fn a_flood_of_commas_is_refused_unless_it_is_quoted() {
    let commas = ",".repeat(2 << 20);
    let problem = |text: String| read(text).unwrap_err();
    assert_eq!(problem(format!("ts,x\n1,a\n{commas}\n")), "line 3: a row has over a million cells");
    assert_eq!(problem(commas.clone()), "line 1: no header ends within the first MiB");
    assert_eq!(read(format!("ts,x\n1,\"{commas}\"\n2,a\n")), Ok(vec![(0, None), (1000, None)]));
}

proptest! {
    #[test]
    fn no_file_causes_a_panic(text in "(timestamp|model|count|date|end_ts,duration|Total|9:00|\\{\"ts\":|\\}|f,1,2|[0-9]{1,4}|2024-01-01|[,;\t\"\r\n.:eé -]){0,30}") {
        if let Ok(events) = read(&text) {
            prop_assert!(!events.is_empty() && events.is_sorted_by_key(|event| event.0));
        }
    }
}
