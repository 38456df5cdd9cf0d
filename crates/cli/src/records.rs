//! Reading the flight records that a command line names.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use dist_core::flight::FlightRecord;

use crate::print;

/// One damaged record must not hide what the others show, so it only sets the exit status.
pub(crate) fn read(paths: &[PathBuf]) -> Result<(Vec<FlightRecord>, ExitCode), Box<dyn Error>> {
    let (mut records, mut status) = (Vec::new(), ExitCode::SUCCESS);
    for file in files_of(paths)? {
        match FlightRecord::read(&file) {
            Ok(record) => records.push(record),
            Err(error) => {
                print::note(format_args!("distctl: {error}"));
                status = ExitCode::FAILURE;
            }
        }
    }
    Ok((records, status))
}

fn files_of(paths: &[PathBuf]) -> Result<Vec<PathBuf>, Box<dyn Error>> {
    let each =
        paths.iter().map(|it| if it.is_dir() { records_in(it) } else { Ok(vec![it.clone()]) });
    Ok(each.collect::<Result<Vec<_>, _>>()?.concat())
}

fn records_in(directory: &Path) -> Result<Vec<PathBuf>, Box<dyn Error>> {
    let name = directory.display();
    let entries = directory.read_dir().map_err(|cause| format!("cannot read {name}: {cause}"))?;
    let records = entries.flatten().filter(|entry| {
        let file = entry.file_name();
        file.to_str().is_some_and(|file| file.starts_with("flight-") && file.ends_with(".json"))
    });
    let files: Vec<_> = records.map(|entry| entry.path()).collect();
    if files.is_empty() {
        let advice = "with DIST_FLIGHT_DIR set, ranks write them on a failure, and with \
                      DIST_FLIGHT_CALLS too, at the end";
        return Err(format!("{name} holds no flight-*.json; {advice}").into());
    }
    Ok(files)
}
