//! What settings need from the machine.

use std::fs::{self, File};
use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};

use crate::names::Names;

/// The names and files of a machine.
pub trait Host: Send + Sync {
    /// The first IPv4 address of a host name.
    fn address(&self, name: &str) -> Option<Ipv4Addr>;

    /// Starts the lookup timeout of one console command, which must not block the control thread.
    fn hurry(&self) {}

    /// The port of a service name.
    fn port(&self, service: &str) -> Option<u16>;

    /// The first `most` bytes of a file.
    fn read(&self, path: &Path, most: usize) -> io::Result<Vec<u8>>;

    /// The names of the first `most` files in a folder, in any order. Folders, pipes and devices
    /// are left out.
    fn list(&self, _folder: &Path, _most: usize) -> io::Result<Vec<String>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// One name for all the paths that lead to a file.
    fn identify(&self, path: &Path) -> PathBuf {
        path.components().collect()
    }

    /// Whether this is a pipe or a device, where reading again would wait or find nothing.
    fn is_stream(&self, _path: &Path) -> bool {
        false
    }
}

/// This machine.
pub(crate) struct System {
    hosts: Names<Ipv4Addr>,
    services: Names<u16>,
}

impl Default for System {
    fn default() -> System {
        let hosts = Names::new(|name| {
            dns_lookup::lookup_host(name).ok()?.find_map(|address| match address {
                IpAddr::V4(address) => Some(address),
                IpAddr::V6(_) => None,
            })
        });
        let services = Names::new(|name| {
            Some(
                dns_lookup::getaddrinfo(None, Some(name), None).ok()?.next()?.ok()?.sockaddr.port(),
            )
        });
        System { hosts, services }
    }
}

impl Host for System {
    fn address(&self, name: &str) -> Option<Ipv4Addr> {
        self.hosts.find(name)
    }

    fn hurry(&self) {
        self.hosts.hurry();
        self.services.hurry();
    }

    fn port(&self, service: &str) -> Option<u16> {
        self.services.find(service)
    }

    fn read(&self, path: &Path, most: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        File::open(path)?.take(most as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn list(&self, folder: &Path, most: usize) -> io::Result<Vec<String>> {
        // A broken link stays, so that reading it fails and its feeds do not silently end.
        let is_other = |it: &fs::DirEntry| fs::metadata(it.path()).is_ok_and(|it| !it.is_file());
        let files = fs::read_dir(folder)?.filter(|entry| !entry.as_ref().is_ok_and(is_other));
        files.take(most).map(|it| Ok(it?.file_name().to_string_lossy().into_owned())).collect()
    }

    fn identify(&self, path: &Path) -> PathBuf {
        fs::canonicalize(path).unwrap_or_else(|_| path.to_owned())
    }

    fn is_stream(&self, path: &Path) -> bool {
        fs::metadata(path).is_ok_and(|it| !it.is_file() && !it.is_dir())
    }
}
