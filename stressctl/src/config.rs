//! `--config FILE`: flags kept in a TOML file.

pub mod document;
pub mod settings;

use std::{
    collections::HashMap,
    ffi::OsString,
    path::{Path, PathBuf},
};

use clap::{Arg, ArgMatches, Command, CommandFactory, FromArgMatches, parser::ValueSource};

use self::document::Document;
use crate::{Cli, exit::Failure};

const FLAG: &str = "config";

/// Where each setting that a file gave is written, such as `run.toml, line 3`.
#[derive(Default)]
pub struct Places(HashMap<String, String>);

impl Places {
    /// Points a complaint about a flag at the line that set it.
    pub fn locate(&self, mut failure: Failure) -> Failure {
        if let Some(place) = settings::leading_key(&failure.message).and_then(|key| self.0.get(key))
        {
            failure.message = format!("{place}: {}", failure.message);
        }
        failure
    }
}

/// Parses the command line, with any `--config` filling in the flags that it does not give.
pub fn parse_command_line() -> Result<(Cli, Places), Failure> {
    let mut words: Vec<OsString> = std::env::args_os().collect();
    let mut root = with_config_flag(Cli::command());
    root.build();
    // Leniently at first, since the file may hold a flag that is required.
    let typed = root.clone().ignore_errors(true).try_get_matches_from(&words).unwrap_or_default();
    let (command, typed) = innermost(&root, &typed);
    let mut places = Places::default();
    if let Ok(Some(path)) = typed.try_get_one::<PathBuf>(FLAG) {
        words.extend(file_flags(path, command, typed, &mut places)?.into_iter().map(Into::into));
    }
    match root.try_get_matches_from(words).and_then(|all| Cli::from_arg_matches(&all)) {
        Ok(cli) => Ok((cli, places)),
        Err(error) => match settings::blamed_key(&error).and_then(|key| places.0.get(key)) {
            Some(place) => {
                Err(Failure::bad_input(format!("{place}: {}", settings::complaint(&error))))
            }
            None => error.exit(),
        },
    }
}

fn file_flags(
    path: &Path,
    command: &Command,
    typed: &ArgMatches,
    places: &mut Places,
) -> Result<Vec<String>, Failure> {
    let document = Document::read(path)?;
    let table = document.root()?;
    let is_typed =
        |arg: &&Arg| typed.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine);
    let excludes = |a: &Arg, b: &Arg| command.get_arg_conflicts_with(a).contains(&b);
    let is_overridden = |arg: &Arg| {
        let mut given = command.get_arguments().filter(is_typed);
        given.any(|given| given == arg || excludes(given, arg) || excludes(arg, given))
    };
    let flags = settings::to_flags(&table, command, &[], is_overridden)?;
    let keys = flags.iter().filter_map(|flag| settings::leading_key(flag));
    places.0.extend(keys.map(|key| (key.into(), table.place(key))));
    Ok(flags)
}

fn with_config_flag(command: Command) -> Command {
    let command = command.mut_subcommands(with_config_flag);
    if !settings::takes_settings(&command) {
        return command;
    }
    let flag = Arg::new(FLAG).long(FLAG).value_name("FILE").help_heading(None);
    command.arg(
        flag.value_parser(clap::value_parser!(PathBuf))
            .help("Read settings from a TOML file whose keys are these flags; flags override it"),
    )
}

fn innermost<'a>(command: &'a Command, matches: &'a ArgMatches) -> (&'a Command, &'a ArgMatches) {
    let inner = matches.subcommand();
    inner
        .and_then(|(name, matches)| Some(innermost(command.find_subcommand(name)?, matches)))
        .unwrap_or((command, matches))
}
