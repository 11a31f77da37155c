//! Finds stored runs, and keeps only what a history needs of each, since a year's do not fit in memory.

use std::{
    borrow::Cow,
    collections::{BTreeSet, HashMap},
    io,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::SystemTime,
};

use gpu_health::{
    GpuStatus, Level, Test, Verdict,
    facts::key,
    wear::{Counter, Gauge},
};
use parking_lot::Mutex;
use serde::Deserialize;

use crate::{
    Error, hosts, json,
    report::page::{counted, text},
    stored::{SUMMARY, folder_of},
};

/// Enough for `runs/EXPERIMENT/TRIAL/results/CASE` in a folder for each month.
const MOST_DEPTH: usize = 8;
/// Each holds one run's file.
const MOST_THREADS: usize = 8;
const LISTED_UNREADABLE: usize = 10;

#[derive(Clone, Debug)]
pub struct Identity {
    pub uuid: String,
    pub serial: Option<String>,
    pub name: String,
}

/// One card in one run.
#[derive(Debug, PartialEq)]
pub struct Sample {
    pub at: SystemTime,
    /// Such as `gpu03 GPU 1`.
    pub place: Arc<str>,
    pub level: Option<Level>,
    pub status: GpuStatus,
    counters: [Option<u64>; Counter::ALL.len()],
    rates: [Option<f32>; Test::ALL.len()],
    temperature_c: Option<f32>,
}

impl Sample {
    pub fn counter(&self, counter: Counter) -> Option<u64> {
        self.counters[counter as usize]
    }

    pub fn gauge(&self, gauge: Gauge) -> Option<f64> {
        match gauge {
            Gauge::Rate(test) => self.rates[test as usize],
            Gauge::Temperature => self.temperature_c,
        }
        .map(f64::from)
    }
}

#[derive(Deserialize)]
struct Summary<'a> {
    format: u64,
    #[serde(default)]
    settings: Settings,
    verdict: Verdict,
    started_at: Option<String>,
    #[serde(borrow)]
    gpus: Vec<Row<'a>>,
}

#[derive(Default, Deserialize)]
struct Settings {
    level: Option<Level>,
}

/// Borrowed from the file unless it has an escape.
#[derive(Deserialize, PartialEq, Eq, Hash)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl std::borrow::Borrow<str> for Text<'_> {
    fn borrow(&self) -> &str {
        &self.0
    }
}

#[derive(Deserialize)]
struct Row<'a> {
    worker: String,
    gpu: u32,
    status: GpuStatus,
    tested_at: Option<String>,
    #[serde(borrow)]
    facts: HashMap<Text<'a>, Text<'a>>,
    #[serde(borrow, default)]
    rates: HashMap<Text<'a>, Rate>,
    peak_temperature_c: Option<f32>,
}

#[derive(Deserialize)]
struct Rate {
    value: Option<f32>,
}

pub struct Runs {
    pub count: usize,
    pub cards: Vec<(Identity, Vec<Sample>)>,
    pub notes: Vec<String>,
}

#[derive(Default)]
struct Gathered {
    /// By UUID, and then by turn among those that share it in one run, as MIG slices do.
    cards: HashMap<(String, usize), (Identity, Vec<Sample>)>,
    without_uuid: usize,
    unreadable: Vec<String>,
}

pub fn all(folders: &[PathBuf]) -> Result<Runs, Error> {
    let mut paths = BTreeSet::new();
    for folder in folders {
        let mut found = Vec::new();
        find(folder_of(folder), MOST_DEPTH, &mut found)?;
        if found.is_empty() {
            return Err(Error::reading(folder)(io::Error::other(format!("it holds no {SUMMARY}"))));
        }
        paths.extend(found);
    }
    let (next, gathered) = (Mutex::new(paths.iter()), Mutex::new(Gathered::default()));
    let take = || next.lock().next();
    let work = || {
        while let Some(path) = take() {
            match samples(path).map_err(Error::reading(path)) {
                Ok(samples) => gathered.lock().add(samples),
                Err(error) => gathered.lock().unreadable.push(error.to_string()),
            }
        }
    };
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    thread::scope(|scope| {
        (1..threads).for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, work)));
        work();
    });

    let Gathered { cards, without_uuid, mut unreadable } = gathered.into_inner();
    unreadable.sort();
    if cards.is_empty() {
        let problem = unreadable.pop().unwrap_or("none of these runs gives a card's UUID".into());
        return Err(Error::reading(folders.first().map_or(Path::new("."), |it| it))(
            io::Error::other(problem),
        ));
    }
    let mut notes = Vec::from_iter(unreadable.iter().take(LISTED_UNREADABLE).cloned());
    notes.extend(
        (!unreadable.is_empty())
            .then(|| format!("{} left out as unreadable", counted(unreadable.len(), "run"))),
    );
    notes.extend((without_uuid > 0).then(|| {
        format!("{} left out for want of a UUID or a date", counted(without_uuid, "reading"))
    }));
    Ok(Runs { count: paths.len() - unreadable.len(), cards: cards.into_values().collect(), notes })
}

/// A run's own folder is not searched further, since it may hold the shares that it was merged from.
fn find(folder: &Path, depth: usize, found: &mut Vec<PathBuf>) -> Result<(), Error> {
    if let Ok(summary) = folder.join(SUMMARY).canonicalize() {
        found.push(summary);
        return Ok(());
    }
    for entry in folder.read_dir().map_err(Error::reading(folder))? {
        let path = entry.map_err(Error::reading(folder))?.path();
        let is_link_to_no_run = path.is_symlink() && !path.join(SUMMARY).exists();
        if depth > 0 && path.is_dir() && !is_link_to_no_run {
            find(&path, depth - 1, found)?;
        }
    }
    Ok(())
}

/// `None` for a GPU that cannot be followed.
fn samples(path: &Path) -> io::Result<Vec<Option<(Identity, Sample)>>> {
    let json = clockwork_io::text::read(path, json::MAX_MIB)?;
    // One pass, since most of the time goes here.
    let summary = serde_json::from_str::<Summary>(&json).map_err(io::Error::from);
    let summary = match summary {
        Ok(summary) if summary.format == json::FORMAT => summary,
        other => {
            return Err(json::parse::<serde::de::IgnoredAny>(&json)
                .err()
                .or(other.err())
                .expect("one is wrong"));
        }
    };
    let level = summary.settings.level;
    let sample = |row: &Row| {
        let fact = |key: &str| row.facts.get(key).map(|text| &*text.0);
        let at = humantime::parse_rfc3339(row.tested_at.as_ref().or(summary.started_at.as_ref())?)
            .ok()?;
        let identity = Identity {
            uuid: fact(key::UUID)?.into(),
            serial: fact(key::SERIAL).map(Into::into),
            name: fact(key::NAME).unwrap_or_default().into(),
        };
        // Only a whole burn-in gives figures that can be set beside another's.
        let is_whole = summary.verdict != Verdict::Incomplete && row.status != GpuStatus::Untested;
        let is_burnt_in = is_whole && level > Some(Level::Passive);
        let rate = |test: Test| row.rates.get(test.name())?.value.filter(|_| is_burnt_in);
        let sample = Sample {
            at,
            place: format!("{} GPU {}", text(hosts::name(&row.worker, fact(key::HOST))), row.gpu)
                .into(),
            level,
            status: if is_whole || row.status == GpuStatus::Fail {
                row.status
            } else {
                GpuStatus::Untested
            },
            counters: std::array::from_fn(|index| fact(Counter::ALL[index].key())?.parse().ok()),
            rates: std::array::from_fn(|index| rate(Test::ALL[index])),
            temperature_c: row.peak_temperature_c.filter(|_| is_burnt_in),
        };
        Some((identity, sample))
    };
    Ok(summary.gpus.iter().map(sample).collect())
}

impl Gathered {
    fn add(&mut self, run: Vec<Option<(Identity, Sample)>>) {
        self.without_uuid += run.iter().filter(|sample| sample.is_none()).count();
        let mut turns = HashMap::<_, usize>::new();
        for (identity, mut sample) in run.into_iter().flatten() {
            let turn =
                *turns.entry(identity.uuid.clone()).and_modify(|turn| *turn += 1).or_default();
            let (_, samples) =
                self.cards.entry((identity.uuid.clone(), turn)).or_insert((identity, Vec::new()));
            if let Some(last) = samples.last().filter(|last| last.place == sample.place) {
                sample.place = last.place.clone();
            }
            samples.push(sample);
        }
    }
}
