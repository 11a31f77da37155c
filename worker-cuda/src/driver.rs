//! The part of the CUDA driver that the worker uses.
//!
//! Nothing but the memory test's spare pages is ever freed: the worker allocates at start and at registration, and nothing
//! unregisters a model. So every handle stays valid, and queued work cannot outlive its memory.
//! cudarc's safe layer would order all work on the one arena, and so keep loads from overlapping
//! Infers.

#![allow(unsafe_code)]

// First, for its macro.
#[macro_use]
mod library;
mod host_memory;
mod nccl;
mod stream;

use std::{
    ffi::{CStr, CString},
    marker::PhantomData,
    ptr,
};

use bytemuck::NoUninit;
use cudarc::driver::sys::{self, CUresult};

pub use self::{
    host_memory::{Exchange, Pinned},
    nccl::{Communicator, Nccl},
    stream::Stream,
};
use crate::messages::SharedMemory;

/// Where the device finds memory: its own, or pinned memory on the host.
pub type Address = u64;

/// A call that the driver refused.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{call} failed with {}", describe(*.cause))]
pub struct Error {
    call: &'static str,
    cause: CUresult,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn is_out_of_memory(&self) -> bool {
        self.cause == CUresult::CUDA_ERROR_OUT_OF_MEMORY
    }

    /// As in exclusive mode, when another program holds the card.
    pub fn is_unavailable(&self) -> bool {
        self.cause == CUresult::CUDA_ERROR_DEVICE_UNAVAILABLE
    }

    pub fn is_no_device(&self) -> bool {
        self.cause == CUresult::CUDA_ERROR_NO_DEVICE
    }
}

fn describe(cause: CUresult) -> String {
    let (mut name, mut text) = (ptr::null(), ptr::null());
    // SAFETY: each writes one pointer, and on success that is to a static string with a NUL.
    let words = unsafe {
        (call!(cuGetErrorName(cause, &mut name)).and(call!(cuGetErrorString(cause, &mut text))))
            .map(|()| [name, text].map(|words| CStr::from_ptr(words).to_string_lossy()))
    };
    words.map_or(format!("CUDA error {}", cause as u32), |[name, text]| format!("{name} ({text})"))
}

/// A driver's handle.
#[derive(Debug)]
struct Handle<T>(*mut T);

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}
// SAFETY: the driver takes its handles from any thread. Graphs alone must not be used by two at
// once, and launching one takes `&mut`.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Handle<T> {}

fn create<T>(make: impl FnOnce(&mut *mut T) -> Result<()>) -> Result<Handle<T>> {
    let mut handle = ptr::null_mut();
    make(&mut handle).map(|()| Handle(handle))
}

/// Proof that the driver's library is there.
#[derive(Clone, Copy, Debug)]
pub struct Driver(());

impl Driver {
    pub fn find() -> Option<Self> {
        library::is_there().then_some(Self(()))
    }

    /// The newest CUDA that it supports, as (major, minor).
    pub fn version(self) -> Result<(i32, i32)> {
        let mut version = 0;
        // SAFETY: it writes one integer, to `version`.
        unsafe { call!(cuDriverGetVersion(&mut version)) }
            .map(|()| (version / 1000, version % 1000 / 10))
    }

    /// Initialises the driver, and lists the GPUs. This makes no context.
    pub fn start(self) -> Result<Vec<Device>> {
        let mut count = 0;
        // SAFETY: the first takes no pointer, and the second writes one integer, to `count`.
        unsafe { call!(cuInit(0)).and_then(|()| call!(cuDeviceGetCount(&mut count))) }?;
        let get = |ordinal| {
            let mut device = 0;
            // SAFETY: it writes one integer, to `device`.
            unsafe { call!(cuDeviceGet(&mut device, ordinal)) }.map(|()| Device(device))
        };
        (0..count).map(get).collect()
    }
}

fn until_nul(text: &[u8]) -> String {
    CStr::from_bytes_until_nul(text).unwrap_or_default().to_string_lossy().into()
}

/// What sets the size of a card's tests.
#[derive(Clone, Copy, Debug)]
pub struct Attributes {
    pub compute_capability: (u32, u32),
    pub sm_count: u32,
    pub clock_mhz: u32,
    pub memory_bytes_per_second: u64,
    pub l2_bytes: u64,
    /// The most shared memory that one block can ask for.
    pub shared_bytes: u32,
    pub fp32_to_fp64_ratio: u32,
    /// Its memory is the host's.
    pub is_integrated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Device(sys::CUdevice);

impl Device {
    pub fn name(self) -> Result<String> {
        let mut text = [0u8; 256];
        // SAFETY: it writes at most the length that it is given, which is that of `text`.
        unsafe { call!(cuDeviceGetName(text.as_mut_ptr().cast(), text.len() as i32, self.0)) }?;
        Ok(until_nul(&text))
    }

    /// Spelled as NVML and nvidia-smi spell it. A MIG slice gives its whole card's.
    pub fn uuid(self) -> Result<String> {
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: it writes only `uuid`.
        unsafe { call!(cuDeviceGetUuid(&mut uuid, self.0)) }?;
        let hex = format!("{:032x}", u128::from_be_bytes(bytemuck::cast(uuid.bytes)));
        let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &hex[group]);
        Ok(format!("GPU-{}", groups.join("-")))
    }

    pub fn pci_address(self) -> Result<String> {
        let mut text = [0u8; 32];
        // SAFETY: it writes at most the length that it is given, which is that of `text`.
        unsafe { call!(cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), text.len() as i32, self.0)) }?;
        Ok(until_nul(&text))
    }

    pub fn attributes(self) -> Result<Attributes> {
        use sys::CUdevice_attribute::*;
        let get = |attribute| {
            let mut value = 0;
            // SAFETY: it writes one integer, to `value`, and the driver listed this device.
            unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, self.0)) }
                .map(|()| value as u32)
        };
        let bus_bytes = u64::from(get(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?) / 8;
        let memory_hz = u64::from(get(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?) * 1000;
        Ok(Attributes {
            compute_capability: (
                get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            sm_count: get(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            clock_mhz: get(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)? / 1000,
            memory_bytes_per_second: 2 * memory_hz * bus_bytes,
            l2_bytes: get(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?.into(),
            shared_bytes: get(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            fp32_to_fp64_ratio: get(CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO)?,
            is_integrated: get(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
        })
    }

    pub fn can_reach(self, peer: Self) -> Result<bool> {
        let mut can = 0;
        // SAFETY: it writes one integer, to `can`, and the driver listed both devices.
        unsafe { call!(cuDeviceCanAccessPeer(&mut can, self.0, peer.0)) }.map(|()| can != 0)
    }

    /// Makes the GPU's context, and enters it.
    pub fn open(self) -> Result<Context> {
        // SAFETY: it writes one handle, to the place that `create` lends.
        let context =
            Context(create(|context| unsafe { call!(cuDevicePrimaryCtxRetain(context, self.0)) })?);
        context.enter().map(|()| context)
    }
}

/// One GPU. A thread must [`enter`](Self::enter) it before using it, or what was made from it.
#[derive(Clone, Copy, Debug)]
pub struct Context(Handle<sys::CUctx_st>);

impl Context {
    pub fn enter(self) -> Result<()> {
        // SAFETY: the context is never released.
        unsafe { call!(cuCtxSetCurrent(self.0.0)) }
    }

    pub fn share(self, allocation: Address) -> Result<SharedMemory> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: it writes only `handle`, and refuses an address that is no allocation.
        unsafe { call!(cuIpcGetMemHandle(&mut handle, allocation)) }
            .map(|()| bytemuck::cast(handle.reserved))
    }

    /// Maps a peer's memory, with no context on the peer.
    pub fn map(self, memory: SharedMemory) -> Result<Address> {
        let (mut address, handle) = (0, sys::CUipcMemHandle { reserved: bytemuck::cast(memory) });
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: it writes only `address`, and refuses a handle that no process shared.
        unsafe { call!(cuIpcOpenMemHandle_v2(&mut address, handle, flags)) }.map(|()| address)
    }

    /// Free and total bytes.
    pub fn memory(self) -> Result<(u64, u64)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes one integer to each.
        unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok((free as u64, total as u64))
    }

    pub fn allocate(self, bytes: u64) -> Result<Address> {
        let mut address = 0;
        // SAFETY: it writes one address, to `address`, and the host never dereferences that.
        unsafe { call!(cuMemAlloc_v2(&mut address, bytes as usize)) }.map(|()| address)
    }

    /// The caller has waited for all work on it.
    pub fn free(self, allocation: Address) -> Result<()> {
        // SAFETY: it is device memory, which no reference of the host's points into.
        unsafe { call!(cuMemFree_v2(allocation)) }
    }

    pub fn stream(self) -> Result<Stream> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: it writes one handle, to the place that `create` lends.
        create(|stream| unsafe { call!(cuStreamCreate(stream, flags)) }).map(Stream)
    }

    /// An event that is only timed, or waited for by a stream.
    pub fn event(self) -> Result<Event> {
        Event::new(sys::CUevent_flags::CU_EVENT_DEFAULT)
    }

    /// An event that a thread can also wait for, without spinning.
    pub fn waking_event(self) -> Result<Event> {
        Event::new(sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC)
    }

    pub fn compile(self, ptx: &'static str) -> Result<Module> {
        let text = CString::new(ptx).unwrap_or_default();
        // SAFETY: `text` ends in a NUL, and the driver has compiled it when it returns.
        let handle =
            create(|module| unsafe { call!(cuModuleLoadData(module, text.as_ptr().cast())) })?;
        Ok(Module { handle, ptx })
    }
}

/// The one struct that some kernels take.
pub trait Arguments: NoUninit {
    /// The kernels whose own struct this mirrors.
    const KERNELS: &[&CStr];
}

/// Whether `ptx` has this kernel, and it takes an `A`.
fn takes<A: Arguments>(ptx: &str, kernel: &CStr) -> bool {
    let declaration = format!(" {}_param_0[{}]", kernel.to_string_lossy(), size_of::<A>());
    A::KERNELS.contains(&kernel) && ptx.contains(&declaration)
}

#[derive(Clone, Copy, Debug)]
pub struct Module {
    handle: Handle<sys::CUmod_st>,
    ptx: &'static str,
}

impl Module {
    pub fn ptx(&self) -> &'static str {
        self.ptx
    }

    pub fn function<A: Arguments>(&self, name: &CStr) -> Result<Function<A>> {
        assert!(takes::<A>(self.ptx, name), "{name:?} takes other arguments");
        // SAFETY: the module is never unloaded, and `name` ends in a NUL.
        let handle = create(|found| unsafe {
            call!(cuModuleGetFunction(found, self.handle.0, name.as_ptr()))
        });
        handle.map(|handle| Function { handle, shared_bytes: 0, arguments: PhantomData })
    }
}

/// A kernel that takes an `A`.
#[derive(Clone, Copy, Debug)]
pub struct Function<A> {
    handle: Handle<sys::CUfunc_st>,
    shared_bytes: u32,
    arguments: PhantomData<fn(A)>,
}

impl<A> Function<A> {
    /// Gives each block this much dynamic shared memory.
    pub fn with_shared_memory(self, shared_bytes: u32) -> Result<Self> {
        let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: it writes through no pointer, and the function's module is never unloaded.
        unsafe { call!(cuFuncSetAttribute(self.handle.0, attribute, shared_bytes as i32)) }
            .map(|()| Self { shared_bytes, ..self })
    }

    /// How many of its blocks fit on one SM at once.
    pub fn blocks_per_sm(self, threads: u32) -> Result<u32> {
        let mut blocks = 0;
        // SAFETY: it writes one integer, to `blocks`, and the function's module is never unloaded.
        unsafe {
            call!(cuOccupancyMaxActiveBlocksPerMultiprocessor(
                &mut blocks,
                self.handle.0,
                threads as i32,
                self.shared_bytes as usize
            ))
        }
        .map(|()| blocks as u32)
    }
}

#[derive(Debug)]
pub struct Graph(Handle<sys::CUgraphExec_st>);

#[derive(Debug)]
pub struct Event(Handle<sys::CUevent_st>);

impl Event {
    fn new(flags: sys::CUevent_flags) -> Result<Self> {
        // SAFETY: it writes one handle, to the place that `create` lends.
        create(|event| unsafe { call!(cuEventCreate(event, flags as u32)) }).map(Self)
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is never destroyed.
        unsafe { call!(cuEventSynchronize(self.0.0)) }
    }

    /// Both must have happened.
    pub fn ns_since(&self, earlier: &Self) -> Result<u64> {
        let mut ms = 0.0;
        // SAFETY: it writes one float, to `ms`, and neither event is ever destroyed.
        unsafe { call!(cuEventElapsedTime(&mut ms, earlier.0.0, self.0.0)) }?;
        Ok((f64::from(ms) * 1e6) as u64)
    }
}
