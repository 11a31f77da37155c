//! `--config FILE`: flags kept in a TOML file, or in the settings of stored results. A retest
//! takes its first run's in the same way.

use std::{
    collections::HashMap,
    ffi::OsString,
    path::{Path, PathBuf},
};

use clap::{
    Arg, ArgAction, ArgMatches, Command, CommandFactory, FromArgMatches, parser::ValueSource,
};
use serde_json::{Map, Value};
use stress_launch::{
    Failure,
    document::Document,
    retest::{FLEET, Retest},
    text::leading_key,
};

use crate::{
    Cli,
    flags::values::WITHHELD,
    retest::{self, ADDED_TO},
    settings,
    terminal::say,
};

const FLAG: &str = "config";

/// Where each setting that a file gave is written, such as `run.toml, line 3`.
#[derive(Default)]
pub struct Places(HashMap<String, String>);

impl Places {
    /// Points a complaint about a flag at the line that set it.
    pub fn locate(&self, failure: Failure) -> Failure {
        match leading_key(&failure.message).and_then(|key| self.0.get(key)) {
            Some(place) => failure.about(place),
            None => failure,
        }
    }

    fn add(&mut self, flags: &[String], place_of: impl Fn(&str) -> String) {
        let keys = flags.iter().filter_map(|flag| leading_key(flag));
        self.0.extend(keys.map(|key| (key.into(), place_of(key))));
    }
}

/// Parses the command line, with any `--config` filling in the flags that it does not give.
pub fn parse_command_line() -> Result<(Cli, Places), Failure> {
    let mut words: Vec<OsString> = std::env::args_os().collect();
    let mut root = with_config_flag(Cli::command());
    root.build();
    let inner = words.iter().skip(1).try_fold(&root, |at, word| at.find_subcommand(word).ok_or(at));
    let command = inner.unwrap_or_else(|innermost| innermost);
    let turned_off = take_switch_values(&mut words, command)?;

    // Leniently at first, since the file may hold a flag that is required.
    let given = Given::parse(&root, command, &words, &turned_off);
    let mut places = Places::default();
    if let Ok(Some(path)) = given.matches.try_get_one::<PathBuf>(FLAG) {
        let flags = given.flags_of_file(path, &mut places)?;
        words.extend(flags.into_iter().map(Into::into));
    }
    let given = Given::parse(&root, command, &words, &turned_off);
    let is_check = settings::flag(command, "level").is_some();
    // The command itself says why a run cannot be read. A search or a sweep takes only its workers.
    if let Ok(Some(folder)) = given.matches.try_get_one::<PathBuf>("retest")
        && settings::flag(command, "format").is_some()
        && let Ok(first) = Retest::read(folder, is_check)
    {
        let inherited = retest::inherited(&first, is_check, |key| given.values(key));
        let is_added_to = |arg: &Arg| arg.get_long().is_some_and(|key| ADDED_TO.contains(&key));
        let mut flags =
            stored_flags(&inherited, command, |arg| !is_added_to(arg) && given.overrides(arg))
                .map_err(|failure| failure.about("--retest"))?;
        flags.retain(|flag| !words.contains(&flag.into()));
        places.add(&flags, |_| format!("the settings of {folder:?}"));
        words.extend(flags.into_iter().map(Into::into));
    }
    match root.try_get_matches_from(words).and_then(|all| Cli::from_arg_matches(&all)) {
        Ok(cli) => Ok((cli, places)),
        Err(error) => match settings::blamed_key(&error).and_then(|key| places.0.get(key)) {
            Some(place) => Err(Failure::bad_input(settings::complaint(&error)).about(place)),
            None => error.exit(),
        },
    }
}

/// The flags that have been given so far.
struct Given<'a> {
    command: &'a Command,
    matches: ArgMatches,
    turned_off: &'a [String],
}

impl<'a> Given<'a> {
    fn parse(
        root: &Command,
        command: &'a Command,
        words: &[OsString],
        turned_off: &'a [String],
    ) -> Self {
        let all = root.clone().ignore_errors(true).try_get_matches_from(words).unwrap_or_default();
        let inner = std::iter::successors(Some(&all), |outer| Some(outer.subcommand()?.1));
        Self { command, matches: inner.last().unwrap_or(&all).clone(), turned_off }
    }

    fn has(&self, arg: &Arg) -> bool {
        self.matches.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine)
    }

    fn values(&self, key: &str) -> Vec<String> {
        let arg = settings::flag(self.command, key).filter(|arg| self.has(arg));
        let values = arg.and_then(|arg| self.matches.get_raw(arg.get_id().as_str()));
        values.into_iter().flatten().map(|value| value.to_string_lossy().into()).collect()
    }

    fn overrides(&self, arg: &Arg) -> bool {
        let excludes = |a: &Arg, b: &Arg| self.command.get_arg_conflicts_with(a).contains(&b);
        let mut given = self.command.get_arguments().filter(|arg| self.has(arg));
        // `--verify=false` takes `verify-tolerance` with it.
        let key = format!("{}-", arg.get_long().unwrap_or_default());
        self.turned_off.iter().any(|switch| key.starts_with(&format!("{switch}-")))
            || given.any(|given| given == arg || excludes(given, arg) || excludes(arg, given))
    }

    fn flags_of_file(&self, path: &Path, places: &mut Places) -> Result<Vec<String>, Failure> {
        let (flags, lists_no_worker);
        if path.extension().is_some_and(|extension| extension == "json") {
            #[derive(serde::Deserialize)]
            struct Stored {
                settings: Map<String, Value>,
            }
            let Stored { settings } =
                stress_report::json::read(path).map_err(Failure::bad_input)?;
            flags = stored_flags(&settings, self.command, |arg| self.overrides(arg))
                .map_err(|failure| failure.about(path.display()))?;
            places.add(&flags, |_| path.display().to_string());
            // Given to the same command, an empty list means what it meant then.
            lists_no_worker =
                settings.contains_key("level") != settings::flag(self.command, "level").is_some();
        } else {
            let document = Document::read(path)?;
            let table = document.root()?;
            flags = settings::to_flags(&table, self.command, &[], |arg| self.overrides(arg))?;
            places.add(&flags, |key| table.place(key));
            lists_no_worker = table.keys().any(|key| ["workers", "nodes"].contains(&key));
        }
        let names_some = |key: &str| {
            !self.values(key).is_empty() || flags.iter().any(|flag| leading_key(flag) == Some(key))
        };
        match lists_no_worker && !["workers", "nodes", "retest"].into_iter().any(names_some) {
            true => Err(Failure::bad_input(
                "it lists no workers, so other cards would be tested in their place; give --workers",
            ).about(path.display())),
            false => Ok(flags),
        }
    }
}

/// Makes `--switch=true` a plain switch, and removes and names each `--switch=false`. Clap could
/// parse them, but would count one that is off as present, in conflicts and requirements.
fn take_switch_values(
    words: &mut Vec<OsString>,
    command: &Command,
) -> Result<Vec<String>, Failure> {
    let is_switch = |arg: &&Arg| matches!(arg.get_action(), ArgAction::SetTrue);
    let switches = command.get_arguments().filter(is_switch).filter_map(Arg::get_long);
    let mut turned_off = Vec::new();
    for key in switches.filter(|_| settings::takes_settings(command)) {
        let [plain, on, off] = ["", "=true", "=false"].map(|value| format!("--{key}{value}"));
        words.iter_mut().filter(|word| **word == *on).for_each(|word| *word = (&plain).into());
        if words.extract_if(.., |word| *word == *off).count() > 0 {
            if words.contains(&plain.into()) {
                return Err(Failure::bad_input(format!("--{key} is turned both on and off")));
            }
            turned_off.push(key.into());
        }
    }
    Ok(turned_off)
}

/// The `settings` of a `summary.json` or a `search.json`, as `--key=value` words.
fn stored_flags(
    stored: &Map<String, Value>,
    command: &Command,
    is_overridden: impl Fn(&Arg) -> bool,
) -> Result<Vec<String>, Failure> {
    let mut flags = Vec::new();
    for (key, value) in stored.iter().filter(|(key, _)| *key != FLEET) {
        let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let words = values.iter().filter_map(|value| match value {
            Value::Null | Value::Bool(false) => None,
            Value::Bool(true) => Some(format!("--{key}")),
            Value::String(text) => Some(format!("--{key}={text}")),
            other => Some(format!("--{key}={other}")),
        });
        match settings::flag(command, key) {
            Some(arg) if is_overridden(arg) => {}
            Some(_) if value.as_str().is_some_and(|text| text.contains(WITHHELD)) => {
                let problem =
                    format!("the text in --{key} was not stored, so give that flag again");
                return Err(Failure::bad_input(problem));
            }
            Some(_) => flags.extend(words),
            None if words.count() == 0 => {}
            // It may be from a later version, or from another command.
            None => say(format!("note: this command has no setting {key:?}, so it is left out")),
        }
    }
    Ok(flags)
}

fn with_config_flag(command: Command) -> Command {
    let command = command.mut_subcommands(with_config_flag);
    if !settings::takes_settings(&command) {
        return command;
    }
    let help = "Read settings from a TOML file whose keys are these flags, or from a stored \
                summary.json. Flags override it, and --SWITCH=false turns a switch off";
    let flag = Arg::new(FLAG).long(FLAG).value_name("FILE").help_heading(None).help(help);
    command.arg(flag.value_parser(clap::value_parser!(PathBuf)))
}
