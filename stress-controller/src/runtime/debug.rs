//! `Debug` for the public types whose insides are closures, sockets or a user's policy.

use std::fmt;

use super::{
    builder::Builder,
    controller::{Controller, Mailbox, Run},
    handle::Handle,
};
use crate::engine::Context;

macro_rules! opaque {
    ($($name:ident $(<$($lifetime:lifetime,)? $policy:ident>)?),*) => {$(
        impl$(<$policy>)? fmt::Debug for $name$(<$($lifetime,)? $policy>)? {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )*};
}

opaque!(Builder, Controller, Handle, Context<'_, P>, Mailbox<P>, Run<P>);
