//! NVRTC: CUDA C++ in, a cubin and a log out. It needs no GPU.

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::Path;

use lorasafe_core::{Error, Result};

use crate::library::{self, REINSTALL_TORCH, Raw, api, call};
use crate::variant::Arch;

api! {
    "NVRTC", REINSTALL_TORCH;
    nvrtcVersion(*mut c_int, *mut c_int);
    nvrtcGetErrorString(c_int) -> *const c_char;
    nvrtcGetNumSupportedArchs(*mut c_int);
    nvrtcGetSupportedArchs(*mut c_int);
    nvrtcCreateProgram(*mut Raw, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char);
    nvrtcDestroyProgram(*mut Raw);
    nvrtcCompileProgram(Raw, c_int, *const *const c_char);
    nvrtcGetProgramLogSize(Raw, *mut usize);
    nvrtcGetProgramLog(Raw, *mut u8);
    nvrtcGetCUBINSize(Raw, *mut usize);
    nvrtcGetCUBIN(Raw, *mut u8);
}

impl Api {
    /// Any failure leaves ComfyUI's own path open, so all of them count as "unavailable".
    fn check(&self, function: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NVRTC returns a static string for every value.
        let name = unsafe { CStr::from_ptr((self.nvrtcGetErrorString)(status)) }.to_string_lossy();
        Err(Error::Unavailable(format!("{function} failed with {name}")))
    }
}

pub struct Nvrtc {
    api: Api,
    pub version: (u32, u32),
    pub archs: Vec<Arch>,
}

impl Nvrtc {
    /// NVRTC opens its builtins by bare name, which finds them only if they are already loaded or on the system's path.
    pub fn load(path: &Path, builtins: Option<&Path>) -> Result<Self> {
        builtins.map(|path| library::open("NVRTC's builtins library", path, REINSTALL_TORCH)).transpose()?;
        let api = Api::load(path)?;
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: the pointers are to live integers.
        unsafe {
            call!(api, nvrtcVersion(&mut major, &mut minor))?;
            call!(api, nvrtcGetNumSupportedArchs(&mut count))?;
        }
        let mut archs = vec![0; count as usize];
        // SAFETY: `archs` has the length that NVRTC asked for.
        unsafe { call!(api, nvrtcGetSupportedArchs(archs.as_mut_ptr())) }?;
        let archs = archs.into_iter().map(|number| Arch(number as u32)).collect();
        Ok(Self { api, version: (major as u32, minor as u32), archs })
    }

    /// Compiles `source`, which may include `headers` (name and text), to a cubin and a log.
    pub fn compile(&self, source: &str, headers: &[(&str, &str)], options: &[String]) -> Result<(Vec<u8>, String)> {
        let source = Strings::new([source]);
        let names = Strings::new(headers.iter().map(|header| header.0));
        let texts = Strings::new(headers.iter().map(|header| header.1));
        let (name, mut program) = (c"lorasafe.cu".as_ptr(), 0);
        // SAFETY: every string is terminated, and both lists have `count` entries.
        unsafe {
            let (count, texts, names) = (names.count(), texts.pointers.as_ptr(), names.pointers.as_ptr());
            call!(self.api, nvrtcCreateProgram(&mut program, source.pointers[0], name, count, texts, names))
        }?;
        let built = self.build(program, &Strings::new(options.iter().map(String::as_str)));
        // SAFETY: the program is live, and is not used again.
        let destroyed = unsafe { call!(self.api, nvrtcDestroyProgram(&mut program)) };
        built.and_then(|built| destroyed.map(|()| built))
    }

    fn build(&self, program: Raw, options: &Strings) -> Result<(Vec<u8>, String)> {
        let api = &self.api;
        // SAFETY: the program is live, and the list has `count` terminated strings.
        let compiled = unsafe { call!(api, nvrtcCompileProgram(program, options.count(), options.pointers.as_ptr())) };
        let log = self.fetch(program, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog)?;
        let log = String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned();
        compiled
            .map_err(|error| Error::Unavailable(format!("NVRTC cannot compile ({error}: {log}). {REINSTALL_TORCH}")))?;
        Ok((self.fetch(program, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)?, log))
    }

    fn fetch(
        &self,
        program: Raw,
        size: unsafe extern "system" fn(Raw, *mut usize) -> c_int,
        get: unsafe extern "system" fn(Raw, *mut u8) -> c_int,
    ) -> Result<Vec<u8>> {
        let mut length = 0;
        // SAFETY: the program is live, and the pointer is to a live integer.
        self.api.check("reading NVRTC's output", unsafe { size(program, &mut length) })?;
        let mut bytes = vec![0; length];
        // SAFETY: `bytes` has the length that NVRTC asked for.
        self.api.check("reading NVRTC's output", unsafe { get(program, bytes.as_mut_ptr()) })?;
        Ok(bytes)
    }
}

/// A C array of C strings.
struct Strings {
    pointers: Vec<*const c_char>,
    _owners: Vec<CString>,
}

impl Strings {
    fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Self {
        let owners: Vec<_> =
            texts.into_iter().map(|text| CString::new(text).expect("our sources have no NUL")).collect();
        Self { pointers: owners.iter().map(|text| text.as_ptr()).collect(), _owners: owners }
    }

    fn count(&self) -> c_int {
        self.pointers.len() as c_int
    }
}
