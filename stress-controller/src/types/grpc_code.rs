//! gRPC's status codes, and where they lie among an action's statuses.

use clockwork_proto::Status;

pub(crate) const FAILED_PRECONDITION: u8 = 9;
pub(crate) const UNIMPLEMENTED: u8 = 12;
/// Above HTTP's.
pub(crate) const FIRST_STATUS: i32 = 1000;

/// Each one's name, and the HTTP status that means the same.
const CODES: [(&str, u16); 17] = [
    ("OK", 200),
    ("CANCELLED", 499),
    ("UNKNOWN", 500),
    ("INVALID_ARGUMENT", 400),
    ("DEADLINE_EXCEEDED", 504),
    ("NOT_FOUND", 404),
    ("ALREADY_EXISTS", 409),
    ("PERMISSION_DENIED", 403),
    ("RESOURCE_EXHAUSTED", 429),
    ("FAILED_PRECONDITION", 400),
    ("ABORTED", 409),
    ("OUT_OF_RANGE", 400),
    ("UNIMPLEMENTED", 501),
    ("INTERNAL", 500),
    ("UNAVAILABLE", 503),
    ("DATA_LOSS", 500),
    ("UNAUTHENTICATED", 401),
];

pub(crate) fn status(code: u8) -> Status {
    Status(FIRST_STATUS + i32::from(code))
}

pub(crate) fn name(code: u8) -> String {
    match CODES.get(usize::from(code)) {
        Some((name, _)) => format!("gRPC {name}"),
        None => format!("gRPC status {code}"),
    }
}

pub(crate) fn as_http(code: u8) -> u16 {
    CODES.get(usize::from(code)).map_or(500, |&(_, status)| status)
}
