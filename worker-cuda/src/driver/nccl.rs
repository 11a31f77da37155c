//! The part of NCCL that the worker uses, loaded at run time. cudarc's loader takes no path.

#![allow(non_camel_case_types, non_snake_case)]

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    path::Path,
    ptr,
};

use cudarc::driver::sys::CUstream as cudaStream_t;
use libloading::Library;

use super::{Address, Stream};

type ncclResult_t = c_int;
type ncclDataType_t = c_int;
type ncclRedOp_t = c_int;
type ncclComm_t = *mut c_void;

const SUCCESS: ncclResult_t = 0;
const UINT64: ncclDataType_t = 5;
const SUM: ncclRedOp_t = 0;
const ID_BYTES: usize = 128;

#[repr(C)]
struct ncclUniqueId([u8; ID_BYTES]);

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        /// The library, which is never unloaded.
        pub struct Nccl {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Nccl {
            pub fn load(path: &Path) -> Result<Self, String> {
                // The cause has the loader's own words.
                let describe = |error: libloading::Error| {
                    std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
                };
                // SAFETY: loading NCCL runs nothing that depends on this program's state.
                let library = Box::leak(Box::new(unsafe { Library::new(path) }.map_err(describe)?));
                // SAFETY: these are the types in `nccl.h`, which the test below holds them to.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name)).map_err(describe)?,)* }) }
            }
        }

        #[cfg(test)]
        const DECLARED: &[(&str, &[&str], &str)] =
            &[$((stringify!($name), &[$(stringify!($argument)),*], stringify!($result))),*];
    };
}

functions! {
    ncclGetVersion(*mut c_int) -> ncclResult_t;
    ncclGetErrorString(ncclResult_t) -> *const c_char;
    ncclGetUniqueId(*mut ncclUniqueId) -> ncclResult_t;
    ncclCommInitRank(*mut ncclComm_t, c_int, ncclUniqueId, c_int) -> ncclResult_t;
    ncclAllReduce(*const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t) -> ncclResult_t;
    ncclCommDestroy(ncclComm_t) -> ncclResult_t;
}

impl Nccl {
    fn check(&self, call: &str, result: ncclResult_t) -> Result<(), String> {
        if result == SUCCESS {
            return Ok(());
        }
        // SAFETY: for any code it returns a static string with a NUL.
        let words = unsafe { CStr::from_ptr((self.ncclGetErrorString)(result)) }.to_string_lossy();
        // The rest is advice on NCCL_DEBUG, whose warning the worker quotes instead.
        Err(format!("{call}: {}", words.split(" (run with").next().unwrap_or_default()))
    }

    /// Such as `2.27.3`.
    pub fn version(&self) -> Result<String, String> {
        let mut code = 0;
        // SAFETY: it writes one integer, to `code`.
        self.check("ncclGetVersion", unsafe { (self.ncclGetVersion)(&mut code) })?;
        // Up to 2.8 the minor number had one digit.
        let major = if code < 10_000 { 1000 } else { 10_000 };
        Ok(format!("{}.{}.{}", code / major, code % major / 100, code % 100))
    }

    /// This process then listens for the ranks, until they have all come.
    pub fn make_id(&self) -> Result<Vec<u8>, String> {
        let mut id = ncclUniqueId([0; ID_BYTES]);
        // SAFETY: it writes only `id`.
        self.check("ncclGetUniqueId", unsafe { (self.ncclGetUniqueId)(&mut id) })?;
        Ok(id.0.into())
    }

    /// Joins with this thread's context, and waits for every other rank.
    pub fn join(&self, id: &[u8], rank: u32, ranks: u32) -> Result<Communicator<'_>, String> {
        let id = ncclUniqueId(id.try_into().or(Err("the id is not one of NCCL's"))?);
        let mut handle = ptr::null_mut();
        // SAFETY: it writes one handle, to `handle`, and refuses a rank that is out of range.
        let result =
            unsafe { (self.ncclCommInitRank)(&mut handle, ranks as c_int, id, rank as c_int) };
        self.check("ncclCommInitRank", result).map(|()| Communicator { nccl: self, handle })
    }
}

/// One rank's end of a group. Unless it is closed, it lasts as long as the process.
pub struct Communicator<'a> {
    nccl: &'a Nccl,
    handle: ncclComm_t,
}

impl Communicator<'_> {
    /// Queues a sum over the ranks of that many bytes of 64-bit words, which wraps round.
    pub fn sum(
        &self,
        from: Address,
        to: Address,
        bytes: u64,
        stream: &Stream,
    ) -> Result<(), String> {
        let [from, to] = [from, to].map(|at| ptr::without_provenance_mut::<c_void>(at as usize));
        let count = bytes as usize / 8;
        // SAFETY: both ends are device memory, which no reference of the host's points into, and the
        // handle has not been closed.
        let result = unsafe {
            (self.nccl.ncclAllReduce)(from, to, count, UINT64, SUM, self.handle, stream.0.0)
        };
        self.nccl.check("ncclAllReduce", result)
    }

    /// Lets what it has sent reach the others.
    pub fn close(self) {
        // SAFETY: this takes the only copy of the handle.
        unsafe { (self.nccl.ncclCommDestroy)(self.handle) };
    }
}

#[cfg(test)]
mod tests {
    use std::{env, fs, path::PathBuf, process::Command};

    use super::*;

    fn in_cpp(rust: &str) -> String {
        let plain = |name: &str| name.trim_start_matches("c_").replace("usize", "size_t");
        match rust.split_once(' ') {
            Some(("*const", name)) => format!("const {}*", plain(name)),
            Some((_, name)) => format!("{}*", plain(name)),
            None => plain(rust),
        }
    }

    #[test]
    #[ignore = "needs NCCL in the Python environment REAL_NCCL, as .ci/steps/45-nccl.sh makes it"]
    fn the_real_library_is_found_and_its_header_agrees() {
        let found =
            crate::discovery::find_nccl(Some(&PathBuf::from(env::var_os("REAL_NCCL").unwrap())));
        let (path, version) = found.unwrap().unwrap();
        let nccl = Nccl::load(&path).unwrap();
        let [first, second] = [(); 2].map(|()| nccl.make_id().unwrap());
        assert!(first != second && nccl.check("call", 4) == Err("call: invalid argument".into()));

        let mut truths = Vec::from_iter(DECLARED.iter().map(|(name, arguments, result)| {
            let arguments = Vec::from_iter(arguments.iter().map(|it| in_cpp(it))).join(", ");
            format!("std::is_same_v<decltype({name}), {}({arguments})>", in_cpp(result))
        }));
        let sizes = [
            ("ncclUniqueId", size_of::<ncclUniqueId>()),
            ("ncclResult_t", size_of::<ncclResult_t>()),
            ("ncclDataType_t", size_of::<ncclDataType_t>()),
            ("ncclRedOp_t", size_of::<ncclRedOp_t>()),
            ("ncclComm_t", size_of::<ncclComm_t>()),
        ];
        truths.extend(sizes.map(|(name, size)| format!("sizeof({name}) == {size}")));
        truths.push(format!(
            "ncclSuccess == {SUCCESS} && ncclUint64 == {UINT64} && ncclSum == {SUM}"
        ));
        truths.push(format!("NCCL_VERSION_CODE == NCCL_VERSION({})", version.replace('.', ",")));

        // The header wants little of CUDA's, and so does not need the toolkit.
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
        write(
            "cuda_runtime.h",
            "#include <cstddef>\n#include <cstdint>\nusing cudaStream_t = struct CUstream_st*;\nusing cudaEvent_t = struct CUevent_st*;\n",
        );
        ["cuda_fp16.h", "cuda_bf16.h", "cuda_fp8.h", "cuda.h"]
            .iter()
            .for_each(|name| write(name, ""));
        let asserts =
            String::from_iter(truths.iter().map(|truth| format!("static_assert({truth});\n")));
        write("check.cpp", &format!("#include <type_traits>\n#include <nccl.h>\n{asserts}"));
        let mut compiler = Command::new("c++");
        compiler.current_dir(&folder).args([
            "-std=c++17",
            "-fsyntax-only",
            "-I.",
            "check.cpp",
            "-I",
        ]);
        assert!(compiler.arg(path.with_file_name("../include")).status().unwrap().success());
    }
}
