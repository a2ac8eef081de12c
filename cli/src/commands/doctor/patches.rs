//! Writes `doctor --patches`.

use std::{collections::BTreeSet, fs, io, path::Path};

use offramp_cli_rules::patches::{self, FILE};
use offramp_model::protection::Assessment;

/// Gives what to tell the operator.
pub(super) fn write(folder: &Path, workloads: &[Assessment]) -> Result<Vec<String>, String> {
    let written = write_all(folder, workloads)
        .map_err(|error| format!("cannot write the patches to {}: {error}", folder.display()))?;
    let mut told = vec![format!(
        "{} has {written} new or changed patches: list it under `components` in your kustomization",
        folder.display()
    )];
    let by_hand = workloads.iter().filter(|row| patches::leaves_work(row)).count();
    if by_hand > 0 {
        told.push(format!(
            "no patch gives {by_hand} of the workloads their whole stop delay: see each one's fix"
        ));
    }
    Ok(told)
}

fn write_all(folder: &Path, workloads: &[Assessment]) -> io::Result<usize> {
    let components = patches::components(workloads);
    refuse_anothers(folder)?;
    components.iter().try_for_each(|component| refuse_anothers(&folder.join(&component.folder)))?;
    fs::create_dir_all(folder)?;
    for component in &components {
        let own = folder.join(&component.folder);
        fs::create_dir_all(&own)?;
        fs::write(own.join(FILE), &component.text)?;
    }
    // A workload that an earlier run mended lacks nothing now, and would lose its delay with its patch.
    let mut all = BTreeSet::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if fs::read_to_string(entry.path().join(FILE)).is_ok_and(|text| patches::is_ours(&text)) {
            all.insert(entry.file_name().to_string_lossy().into_owned());
        }
    }
    fs::write(folder.join(FILE), patches::index(&all))?;
    Ok(components.len())
}

fn refuse_anothers(folder: &Path) -> io::Result<()> {
    for name in [FILE, "kustomization.yml", "Kustomization"] {
        match fs::read_to_string(folder.join(name)) {
            Ok(text) if name == FILE && patches::is_ours(&text) => {}
            Ok(_) => {
                return Err(io::Error::other(format!("doctor did not write its {name}; name a new folder")));
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
