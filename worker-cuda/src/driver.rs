//! The part of the CUDA driver that the worker uses.
//!
//! Nothing here is ever freed: the worker allocates at start and at registration, and nothing
//! unregisters a model. So every handle stays valid, and queued work cannot outlive its memory.
//! cudarc's safe layer would order all work on the one arena, and so keep loads from overlapping
//! Infers.

#![allow(unsafe_code)]

use std::{
    ffi::{CStr, CString},
    marker::PhantomData,
    ptr,
};

use bytemuck::NoUninit;
use cudarc::driver::{DriverError, result, sys};

pub use self::stream::Stream;

/// Where the device finds memory: its own, or pinned memory on the host.
pub type Address = u64;

/// A call that the driver refused.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{call} failed with {}", describe(*.cause))]
pub struct Error {
    call: &'static str,
    cause: DriverError,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn is_out_of_memory(&self) -> bool {
        self.cause.0 == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY
    }

    pub fn is_no_device(&self) -> bool {
        self.cause.0 == sys::CUresult::CUDA_ERROR_NO_DEVICE
    }
}

fn describe(cause: DriverError) -> String {
    match (cause.error_name(), cause.error_string()) {
        (Ok(name), Ok(text)) => format!("{} ({})", name.to_string_lossy(), text.to_string_lossy()),
        _ => format!("CUDA error {}", cause.0 as u32),
    }
}

fn failed(call: &'static str) -> impl Fn(DriverError) -> Error {
    move |cause| Error { call, cause }
}

/// Calls the driver, and names the function in any error.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: handles come from the driver and are never destroyed, and every pointer is to a
        // live value of the type that the function takes.
        unsafe { sys::$function($($argument),*) }.result().map_err(failed(stringify!($function)))
    };
}

// After the macro, which it uses.
mod stream;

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

/// Proof that libcuda is there; cudarc panics on any call without it.
#[derive(Clone, Copy, Debug)]
pub struct Driver(());

impl Driver {
    pub fn find() -> Option<Self> {
        // SAFETY: this only loads the driver's library.
        unsafe { sys::is_culib_present() }.then_some(Self(()))
    }

    /// The newest CUDA that it supports, as (major, minor).
    pub fn version(self) -> Result<(i32, i32)> {
        let mut version = 0;
        call!(cuDriverGetVersion(&mut version)).map(|()| (version / 1000, version % 1000 / 10))
    }

    /// Initialises the driver, and lists the GPUs. This makes no context.
    pub fn start(self) -> Result<Vec<Device>> {
        let mut count = 0;
        call!(cuInit(0))?;
        call!(cuDeviceGetCount(&mut count))?;
        let get = |ordinal| {
            let mut device = 0;
            call!(cuDeviceGet(&mut device, ordinal)).map(|()| Device(device))
        };
        (0..count).map(get).collect()
    }
}

/// What sets the size of a card's tests.
#[derive(Clone, Copy, Debug)]
pub struct Attributes {
    pub compute_capability: (u32, u32),
    pub sm_count: u32,
    pub clock_mhz: u32,
    pub memory_bytes_per_second: u64,
    pub l2_bytes: u64,
    pub fp32_to_fp64_ratio: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Device(sys::CUdevice);

impl Device {
    pub fn name(self) -> Result<String> {
        result::device::get_name(self.0).map_err(failed("cuDeviceGetName"))
    }

    /// Spelled as NVML and nvidia-smi spell it.
    pub fn uuid(self) -> Result<String> {
        let uuid = result::device::get_uuid(self.0).map_err(failed("cuDeviceGetUuid"))?;
        let hex = format!("{:032x}", u128::from_be_bytes(bytemuck::cast(uuid.bytes)));
        let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &hex[group]);
        Ok(format!("GPU-{}", groups.join("-")))
    }

    pub fn pci_address(self) -> Result<String> {
        let mut text = [0u8; 32];
        call!(cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), text.len() as i32, self.0))?;
        Ok(text.into_iter().take_while(|&byte| byte != 0).map(char::from).collect())
    }

    pub fn attributes(self) -> Result<Attributes> {
        use sys::CUdevice_attribute::*;
        let get = |attribute| {
            let mut value = 0;
            call!(cuDeviceGetAttribute(&mut value, attribute, self.0)).map(|()| value as u32)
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
            fp32_to_fp64_ratio: get(CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO)?,
        })
    }

    pub fn can_reach(self, peer: Self) -> Result<bool> {
        let mut can = 0;
        call!(cuDeviceCanAccessPeer(&mut can, self.0, peer.0)).map(|()| can != 0)
    }

    /// Makes the GPU's context, and enters it.
    pub fn open(self) -> Result<Context> {
        let context = Context(create(|context| call!(cuDevicePrimaryCtxRetain(context, self.0)))?);
        context.enter().map(|()| context)
    }
}

/// Lets another process map an allocation.
pub type SharedMemory = [u8; 64];

/// One GPU. A thread must [`enter`](Self::enter) it before using it, or what was made from it.
#[derive(Clone, Copy, Debug)]
pub struct Context(Handle<sys::CUctx_st>);

impl Context {
    pub fn enter(self) -> Result<()> {
        call!(cuCtxSetCurrent(self.0.0))
    }

    pub fn share(self, allocation: Address) -> Result<SharedMemory> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        call!(cuIpcGetMemHandle(&mut handle, allocation)).map(|()| bytemuck::cast(handle.reserved))
    }

    /// Maps a peer's memory, with no context on the peer.
    pub fn map(self, memory: SharedMemory) -> Result<Address> {
        let (mut address, handle) = (0, sys::CUipcMemHandle { reserved: bytemuck::cast(memory) });
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        call!(cuIpcOpenMemHandle_v2(&mut address, handle, flags)).map(|()| address)
    }

    /// Free and total bytes.
    pub fn memory(self) -> Result<(u64, u64)> {
        let (mut free, mut total) = (0, 0);
        call!(cuMemGetInfo_v2(&mut free, &mut total)).map(|()| (free as u64, total as u64))
    }

    pub fn allocate(self, bytes: u64) -> Result<Address> {
        let mut address = 0;
        call!(cuMemAlloc_v2(&mut address, bytes as usize)).map(|()| address)
    }

    /// Copies `contents` into new host memory that every GPU can reach.
    pub fn pin(self, contents: &[u8]) -> Result<Pinned> {
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        let start = create(|start| call!(cuMemHostAlloc(start, contents.len(), flags)))?;
        let mut pinned = Pinned { start: Handle(start.0.cast()), bytes: contents.len() };
        pinned.write(contents);
        Ok(pinned)
    }

    pub fn stream(self) -> Result<Stream> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        create(|stream| call!(cuStreamCreate(stream, flags))).map(Stream)
    }

    /// An event that is only timed, or waited for by a stream.
    pub fn event(self) -> Result<Event> {
        create(|event| call!(cuEventCreate(event, 0))).map(Event)
    }

    /// An event that a thread can also wait for, without spinning.
    pub fn waking_event(self) -> Result<Event> {
        let flags = sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32;
        create(|event| call!(cuEventCreate(event, flags))).map(Event)
    }

    pub fn compile(self, ptx: &'static str) -> Result<Module> {
        let text = CString::new(ptx).unwrap_or_default();
        let handle = create(|module| call!(cuModuleLoadData(module, text.as_ptr().cast())))?;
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
    pub fn function<A: Arguments>(&self, name: &CStr) -> Result<Function<A>> {
        assert!(takes::<A>(self.ptx, name), "{name:?} takes other arguments");
        let handle =
            create(|found| call!(cuModuleGetFunction(found, self.handle.0, name.as_ptr())));
        handle.map(|handle| Function(handle, PhantomData))
    }
}

/// Page-locked host memory. No reference into it is ever made, since a GPU may be using it.
#[derive(Debug)]
pub struct Pinned {
    start: Handle<u8>,
    bytes: usize,
}

impl Pinned {
    /// With unified addressing, a GPU uses the host's own address.
    pub fn address(&self) -> Address {
        self.start.0.expose_provenance() as Address
    }

    pub fn len(&self) -> usize {
        self.bytes
    }

    /// Overwrites the start.
    pub fn write(&mut self, contents: &[u8]) {
        assert!(contents.len() <= self.bytes);
        // SAFETY: it fits, and `contents` cannot be a reference into pinned memory.
        unsafe { ptr::copy_nonoverlapping(contents.as_ptr(), self.start.0, contents.len()) }
    }

    /// Fills `contents`. This does not wait for work that writes here.
    pub fn read(&self, offset: usize, contents: &mut [u8]) {
        assert!(offset <= self.bytes && contents.len() <= self.bytes - offset);
        let start = self.start.0.wrapping_add(offset);
        // SAFETY: as in `write`; and all of it was initialised when it was pinned.
        unsafe { ptr::copy_nonoverlapping(start, contents.as_mut_ptr(), contents.len()) }
    }
}

/// A kernel that takes an `A`.
#[derive(Clone, Copy, Debug)]
pub struct Function<A>(Handle<sys::CUfunc_st>, PhantomData<fn(A)>);

impl<A> Function<A> {
    /// How many of its blocks fit on one SM at once.
    pub fn blocks_per_sm(self, threads: u32) -> Result<u32> {
        let mut blocks = 0;
        call!(cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut blocks, self.0.0, threads as i32, 0))
            .map(|()| blocks as u32)
    }
}

#[derive(Debug)]
pub struct Graph(Handle<sys::CUgraphExec_st>);

#[derive(Debug)]
pub struct Event(Handle<sys::CUevent_st>);

impl Event {
    pub fn wait(&self) -> Result<()> {
        call!(cuEventSynchronize(self.0.0))
    }

    /// Both must have happened.
    pub fn ns_since(&self, earlier: &Self) -> Result<u64> {
        let mut ms = 0.0;
        call!(cuEventElapsedTime(&mut ms, earlier.0.0, self.0.0))?;
        Ok((f64::from(ms) * 1e6) as u64)
    }
}
