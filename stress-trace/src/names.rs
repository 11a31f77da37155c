//! What columns are usually called. Names are compared in lower case, by their letters and digits.

const TIMES: [&str; 14] = [
    "time",
    "ts",
    "date",
    "datetime",
    "arrival",
    "arrivaltime",
    "arrivedat",
    "createdat",
    "start",
    "starttime",
    "offset",
    "epoch",
    "unixtime",
    "seconds",
];
const ENDS: [&str; 9] =
    ["end", "ended", "finish", "finished", "completion", "completed", "stop", "done", "response"];
const DURATIONS: [&str; 3] = ["duration", "latency", "elapsed"];
/// This and the next two are in order of preference.
pub const MODELS: [&str; 6] = ["model", "modelname", "modelid", "modelpath", "function", "func"];
pub const COUNTS: [&str; 5] = ["count", "requests", "requestcount", "numrequests", "invocations"];
/// For prompts and for answers: as Azure, BurstGPT and Mooncake have them, and then as APIs do.
pub const LENGTHS: [&[&str]; 2] = [
    &[
        "contexttokens",
        "requesttokens",
        "inputlength",
        "prompttokens",
        "inputtokens",
        "usageprompttokens",
    ],
    &[
        "generatedtokens",
        "responsetokens",
        "outputlength",
        "completiontokens",
        "outputtokens",
        "usagecompletiontokens",
    ],
];
/// Only Mooncake's traces have this column, and their times are milliseconds from the start.
pub const MOONCAKE: &str = "hash_ids";
pub const TEXTS: [&str; 6] = ["messages", "prompt", "textinput", "prompttext", "text", "hashids"];
/// What may follow a time's name, and how many of that make a second.
const UNITS: [(&str, Option<f64>); 13] = [
    ("", None),
    ("utc", None),
    ("s", Some(1.0)),
    ("sec", Some(1.0)),
    ("secs", Some(1.0)),
    ("seconds", Some(1.0)),
    ("ms", Some(1e3)),
    ("millis", Some(1e3)),
    ("milliseconds", Some(1e3)),
    ("us", Some(1e6)),
    ("µs", Some(1e6)),
    ("ns", Some(1e9)),
    ("nanos", Some(1e9)),
];
pub const MINUTES_PER_SECOND: f64 = 1.0 / 60.0;

pub fn plain(name: &str) -> String {
    name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "")
}

fn words(name: &str) -> impl DoubleEndedIterator<Item = String> {
    name.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).map(plain)
}

/// The unit after a stem that `is_stem` accepts, if the name has such a stem.
fn after_stem(name: &str, is_stem: impl Fn(&str) -> bool) -> Option<Option<f64>> {
    let name = plain(name);
    UNITS.iter().find(|unit| name.strip_suffix(unit.0).is_some_and(&is_stem)).map(|unit| unit.1)
}

fn is_time_stem(stem: &str) -> bool {
    TIMES.contains(&stem) || (stem.ends_with("timestamp") && stem.len() <= 20)
}

fn is_end_stem(stem: &str) -> bool {
    // A response time is a length of time.
    let is_moment = |rest| ["timestamp", "time", "ts", "at"].contains(&rest);
    stem == "end"
        || (stem != "responsetime"
            && ENDS.iter().any(|end| stem.strip_prefix(end).is_some_and(is_moment)))
}

pub fn is_timestamp(name: &str) -> bool {
    after_stem(name, |stem| stem == "timestamp").is_some()
}

pub fn is_arrival(name: &str) -> bool {
    after_stem(name, is_time_stem).is_some() && !is_end(name)
}

pub fn is_end(name: &str) -> bool {
    after_stem(name, is_end_stem).is_some()
        || (plain(name).contains("timestamp") && words(name).any(|word| ENDS.contains(&&*word)))
}

pub fn is_duration(name: &str) -> bool {
    after_stem(name, |stem| DURATIONS.contains(&stem)).is_some()
}

pub fn is_date(name: &str) -> bool {
    plain(name).ends_with("date") || plain(name) == "day"
}

/// Whether it could head the functions of a file of counts.
pub fn is_label(name: &str) -> bool {
    let name = plain(name);
    MODELS.contains(&&*name)
        || ["hashowner", "hashapp", "hashfunction", "app", "name"].contains(&&*name)
}

/// How many of this unit make a second.
pub fn unit(word: &str) -> Option<f64> {
    // Not among the usual units, since `timestamp_min` may be a minimum.
    let is_minutes = ["min", "minute", "minutes"].contains(&&*plain(word));
    after_stem(word, str::is_empty).flatten().or(is_minutes.then_some(MINUTES_PER_SECOND))
}

/// The same, for the unit that ends a column's name.
pub fn unit_in(name: &str) -> Option<f64> {
    let is_known =
        |stem: &str| is_time_stem(stem) || is_end_stem(stem) || DURATIONS.contains(&stem);
    after_stem(name, is_known).unwrap_or_else(|| unit(&words(name).next_back()?))
}
