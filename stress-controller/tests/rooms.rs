//! A room uses only those below it.

use std::{fs, path::Path};

/// From the bottom up. Those in one group do not use each other.
const ROOMS: [&[&str]; 9] = [
    &["types"],
    &["report"],
    &["settings"],
    &["stats"],
    &["detectors"],
    &["collector"],
    &["engine"],
    &["links", "merge", "policies", "print"],
    &["runtime"],
];

/// The first name of each path that begins with `crate::`, in braces or not.
fn used_rooms(source: &str) -> Vec<String> {
    let code = source.lines().filter(|line| !line.trim_start().starts_with("//"));
    let code = code.collect::<String>();
    let mut rooms = Vec::new();
    for path in code.split("crate::").skip(1) {
        let name =
            |text: &str| text.trim_start().chars().take_while(|c| c.is_alphanumeric()).collect();
        let mut depth = 0;
        for (at, c) in path.char_indices() {
            depth += i32::from(c == '{') - i32::from(c == '}');
            if depth == 0 {
                rooms.extend((at == 0).then(|| name(path)));
                break;
            }
            rooms.extend((depth == 1 && matches!(c, '{' | ',')).then(|| name(&path[at + 1..])));
        }
    }
    rooms.retain(|room: &String| !room.is_empty());
    rooms
}

fn trespasses(path: &Path, room: &str) -> Vec<String> {
    if let Ok(entries) = fs::read_dir(path) {
        return entries.flat_map(|entry| trespasses(&entry.unwrap().path(), room)).collect();
    }
    let floor = |room| ROOMS.iter().position(|group| group.contains(&room)).unwrap_or(usize::MAX);
    let used = used_rooms(&fs::read_to_string(path).unwrap());
    let above = used.iter().filter(|&other| other != room && floor(other) >= floor(room));
    above.map(|other| format!("{} uses {other}", path.display())).collect()
}

#[test]
fn no_room_uses_one_beside_or_above_it() {
    assert_eq!(
        used_rooms("use crate::{a::{X, Y}, b::Z,};\nlet _ = crate::c::f({ 1 });"),
        ["a", "b", "c"]
    );
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap() {
        let path = entry.unwrap().path();
        let room = path.file_stem().unwrap().to_str().unwrap();
        if room != "lib" {
            assert!(ROOMS.concat().contains(&room), "{room} is in no room");
            assert_eq!(trespasses(&path, room), [""; 0]);
        }
    }
}

/// Each module of `detectors` that a file names, by `super::` from the top or by its full path.
fn used_detectors(path: &Path, modules: &[String], is_top: bool) -> Vec<String> {
    if let Ok(entries) = fs::read_dir(path) {
        return entries
            .flat_map(|it| used_detectors(&it.unwrap().path(), modules, false))
            .collect();
    }
    let source = fs::read_to_string(path).unwrap_or_default();
    let source = source.replace("crate::", "").replace("detectors::", "crate::");
    let used = used_rooms(&if is_top { source.replace("super::", "crate::") } else { source });
    used.into_iter().filter(|name| modules.contains(name)).collect()
}

#[test]
fn no_detector_uses_itself_through_another() {
    let folder = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/src/detectors"));
    let declared = fs::read_to_string(folder.with_extension("rs")).unwrap();
    let modules = declared.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';'));
    let modules = Vec::from_iter(modules.map(String::from));
    let mut uses = 0;
    for (place, module) in modules.iter().enumerate() {
        let file = used_detectors(&folder.join(module).with_extension("rs"), &modules, true);
        for used in file.iter().chain(&used_detectors(&folder.join(module), &modules, false)) {
            assert!(modules[..=place].contains(used), "{module} uses {used}, which is above it");
            uses += 1;
        }
    }
    assert!(uses > modules.len());
}
