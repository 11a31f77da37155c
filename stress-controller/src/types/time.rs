use std::{
    fmt,
    ops::{Add, AddAssign, Sub, SubAssign},
    time::Duration,
};

/// A moment on the controller's clock, real or virtual, which starts when it begins to connect.
///
/// Arithmetic saturates. It prints as seconds, such as `1.500s`, and [`Time::MAX`] as `never`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(pub(crate) u64);

impl Time {
    /// When the controller began to connect.
    pub const ZERO: Self = Self(0);
    /// Never.
    pub const MAX: Self = Self(u64::MAX);

    /// Nanoseconds since [`Time::ZERO`].
    pub fn as_nanos(self) -> u64 {
        self.0
    }
}

#[inline]
pub(crate) fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl Add<Duration> for Time {
    type Output = Self;

    #[inline]
    fn add(self, later_by: Duration) -> Self {
        Self(self.0.saturating_add(nanos(later_by)))
    }
}

impl Sub<Duration> for Time {
    type Output = Self;

    #[inline]
    fn sub(self, earlier_by: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(earlier_by)))
    }
}

impl Sub for Time {
    type Output = Duration;

    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl AddAssign<Duration> for Time {
    fn add_assign(&mut self, later_by: Duration) {
        *self = *self + later_by;
    }
}

impl SubAssign<Duration> for Time {
    fn sub_assign(&mut self, earlier_by: Duration) {
        *self = *self - earlier_by;
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::MAX {
            return f.write_str("never");
        }
        write!(f, "{:.*}s", f.precision().unwrap_or(3), self.0 as f64 / 1e9)
    }
}
