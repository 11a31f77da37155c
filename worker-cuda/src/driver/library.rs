//! Finds the driver's functions in `libcuda.so.1`.
//!
//! cudarc declares them, but would look in `libcuda.so` first, and that may be the toolkit's stub.

use std::sync::LazyLock;

use cudarc::driver::sys::CUresult;
use libloading::Library;

// SAFETY: loading the driver runs nothing that depends on this program's state.
static LIBRARY: LazyLock<Option<Library>> =
    LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.ok());

pub fn is_there() -> bool {
    LIBRARY.is_some()
}

/// The type of one of cudarc's functions.
pub trait Declared {
    /// That of the C function which it stands for.
    type Foreign: Copy;
}

macro_rules! declare {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest),*> Declared for unsafe fn($first, $($rest),*) -> CUresult {
            type Foreign = unsafe extern "C" fn($first, $($rest),*) -> CUresult;
        }
        declare!($($rest)*);
    };
}
declare!(A B C D E F G H I J K);

/// The address of a function, or null if the driver lacks it.
pub fn address(name: &str) -> usize {
    // SAFETY: any symbol can be read as an address.
    let find =
        |library: &Library| unsafe { library.get::<usize>(name.as_bytes()) }.ok().map(|it| *it);
    LIBRARY.as_ref().and_then(find).unwrap_or(0)
}

/// # Safety
///
/// `address` must be null, or that of the function which `declared` stands for.
pub unsafe fn function<D: Declared>(_declared: D, address: usize) -> Option<D::Foreign> {
    // SAFETY: a function pointer is an address, and the caller vouches for its type.
    (address != 0).then(|| unsafe { std::mem::transmute_copy(&address) })
}

/// Calls the driver, and names the function in any error. Each use needs its own `unsafe`.
macro_rules! call {
    (@inferred $argument:expr) => { _ };
    ($function:ident($($argument:expr),* $(,)?)) => {{
        use cudarc::driver::sys::{self, CUresult};
        use crate::driver::{Error, library};
        static ADDRESS: std::sync::LazyLock<usize> =
            std::sync::LazyLock::new(|| library::address(stringify!($function)));
        let declared: unsafe fn($(call!(@inferred $argument)),*) -> CUresult = sys::$function;
        match library::function(declared, *ADDRESS) {
            Some(function) => match function($($argument),*) {
                CUresult::CUDA_SUCCESS => Ok(()),
                cause => Err(Error { call: stringify!($function), cause }),
            },
            None => Err(Error { call: stringify!($function), cause: CUresult::CUDA_ERROR_NOT_FOUND }),
        }
    }};
}
