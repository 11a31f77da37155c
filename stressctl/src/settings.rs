//! Turns a table of settings into flags. The keys and their checks are clap's own definitions.

use std::collections::BTreeMap;

use clap::{
    Arg, ArgAction, Command,
    error::{ContextKind, ContextValue},
};
use stress_launch::{Failure, document::Table, text::leading_key};

/// Whether a command measures workers, and so can be a case or take `--config`.
pub fn takes_settings(command: &Command) -> bool {
    flag(command, "workers").is_some() && flag(command, "out").is_some()
}

pub fn flag<'a>(command: &'a Command, key: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|arg| arg.get_long() == Some(key))
}

/// The table as `--key=value` words. `own_keys` are the caller's, and are passed over.
pub fn to_flags(
    table: &Table,
    command: &Command,
    own_keys: &[&str],
    is_overridden: impl Fn(&Arg) -> bool,
) -> Result<Vec<String>, Failure> {
    let keys = command.get_arguments().filter_map(Arg::get_long);
    let keys = keys.filter(|key| !["help", "version", "config"].contains(key));
    table.refuse_other_keys(&keys.chain(own_keys.iter().copied()).collect::<Vec<_>>())?;

    let mut flags = Vec::new();
    for key in table.keys().filter(|key| !own_keys.contains(key)) {
        let Some(arg) = flag(command, key).filter(|arg| !is_overridden(arg)) else { continue };
        let values = match arg.get_action() {
            ArgAction::Append => table.list(key)?,
            ArgAction::Set => table.text(key)?.into_iter().collect(),
            _ => {
                flags.extend(table.switch(key)?.then(|| format!("--{key}")));
                continue;
            }
        };
        flags.extend(values.iter().map(|value| format!("--{key}={value}")));
    }
    Ok(flags)
}

/// The key that clap objects to.
pub fn blamed_key(error: &clap::Error) -> Option<&str> {
    match error.get(ContextKind::InvalidArg)? {
        ContextValue::String(flag) => leading_key(flag),
        _ => None,
    }
}

/// Clap's complaint on one line, without its advice about the command line.
pub fn complaint(error: &clap::Error) -> String {
    let text = error.render().to_string();
    let lines = text.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty());
    lines.map(str::trim).collect::<Vec<_>>().join(" ")
}

/// Every subcommand that can be a case, by its kind.
pub fn kinds(command: &Command) -> BTreeMap<String, &Command> {
    let mut found = BTreeMap::new();
    for inner in command.get_subcommands().filter(|inner| !inner.is_hide_set()) {
        let name = inner.get_name();
        found.extend(takes_settings(inner).then(|| (name.into(), inner)));
        found.extend(kinds(inner).into_iter().map(|(kind, it)| (format!("{name} {kind}"), it)));
    }
    found
}
