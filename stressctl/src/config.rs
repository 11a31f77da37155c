//! `--config FILE`: flags kept in a TOML file, or in the settings of stored results.

use std::{
    collections::HashMap,
    ffi::OsString,
    path::{Path, PathBuf},
};

use clap::{Arg, ArgAction, Command, CommandFactory, FromArgMatches, parser::ValueSource};
use serde_json::{Map, Value};
use stress_launch::{Failure, document::Document};

use crate::{Cli, settings, terminal::say};

const FLAG: &str = "config";

/// Where each setting that a file gave is written, such as `run.toml, line 3`.
#[derive(Default)]
pub struct Places(HashMap<String, String>);

impl Places {
    /// Points a complaint about a flag at the line that set it.
    pub fn locate(&self, failure: Failure) -> Failure {
        match stress_launch::text::leading_key(&failure.message).and_then(|key| self.0.get(key)) {
            Some(place) => failure.about(place),
            None => failure,
        }
    }

    fn add(&mut self, flags: &[String], place_of: impl Fn(&str) -> String) {
        let keys = flags.iter().filter_map(|flag| stress_launch::text::leading_key(flag));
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
    let typed = root.clone().ignore_errors(true).try_get_matches_from(&words).unwrap_or_default();
    let inner = std::iter::successors(Some(&typed), |outer| Some(outer.subcommand()?.1));
    let typed = inner.last().unwrap_or(&typed);
    let is_overridden = |arg: &Arg| {
        let is_typed = |arg: &&Arg| {
            typed.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine)
        };
        let excludes = |a: &Arg, b: &Arg| command.get_arg_conflicts_with(a).contains(&b);
        let mut given = command.get_arguments().filter(is_typed);
        // `--verify=false` takes `verify-tolerance` with it.
        let key = format!("{}-", arg.get_long().unwrap_or_default());
        turned_off.iter().any(|switch| key.starts_with(&format!("{switch}-")))
            || given.any(|given| given == arg || excludes(given, arg) || excludes(arg, given))
    };
    let mut places = Places::default();
    if let Ok(Some(path)) = typed.try_get_one::<PathBuf>(FLAG) {
        let flags;
        if path.extension().is_some_and(|extension| extension == "json") {
            flags = stored_flags(path, command, is_overridden)?;
            places.add(&flags, |_| path.display().to_string());
        } else {
            let document = Document::read(path)?;
            let table = document.root()?;
            flags = settings::to_flags(&table, command, &[], is_overridden)?;
            places.add(&flags, |key| table.place(key));
        }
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
    path: &Path,
    command: &Command,
    is_overridden: impl Fn(&Arg) -> bool,
) -> Result<Vec<String>, Failure> {
    #[derive(serde::Deserialize)]
    struct Stored {
        settings: Map<String, Value>,
    }
    let stored: Stored = stress_report::json::read(path).map_err(Failure::bad_input)?;
    let mut flags = Vec::new();
    for (key, value) in &stored.settings {
        let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let words = values.iter().filter_map(|value| match value {
            Value::Null | Value::Bool(false) => None,
            Value::Bool(true) => Some(format!("--{key}")),
            Value::String(text) => Some(format!("--{key}={text}")),
            other => Some(format!("--{key}={other}")),
        });
        match settings::flag(command, key) {
            Some(arg) => flags.extend(words.filter(|_| !is_overridden(arg))),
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
