//! What only the x86 emulator needs: it stands for any chip, but not for all at once.

use std::sync::{Arc, Weak};

use super::driver::create_device;
use super::names::FIRST_CHIP;
use super::sys::Handle;
use super::{BACKEND, Driver, call};
use crate::error::{Error, Result};
use crate::sync::{Mutex, MutexGuard};

/// The chips whose HTP is a V68.
const V68_CHIPS: [u32; 10] = [30, 32, 34, 35, 37, 38, 39, 62, 63, 93];
/// From SoC 30 on, those with an older DSP or none. The emulator takes them all the same.
const CHIPS_WITHOUT_HTP: [u32; 18] =
    [31, 33, 40, 47, 48, 49, 51, 55, 56, 59, 65, 71, 83, 84, 106, 107, 116, 118];

/// Validation follows the device that was created last, so whoever creates one waits its turn.
pub(super) fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock()
}

pub(super) struct EmulatedChip {
    driver: &'static Driver,
    pub handle: Handle,
}

impl EmulatedChip {
    pub fn create(driver: &'static Driver, soc_model: u32, _turn: &MutexGuard<()>) -> Result<Self> {
        // SAFETY: the driver's logger is live.
        let handle = unsafe { create_device(driver.api, driver.logger, Some(soc_model)) }?;
        Ok(Self { driver, handle })
    }
}

impl Drop for EmulatedChip {
    fn drop(&mut self) {
        // SAFETY: its contexts are freed. A failure is in the log.
        unsafe { call!(self.driver.api, deviceFree(self.handle)) }.ok();
    }
}

impl Driver {
    /// Fails for a SoC model that the SDK cannot compile for.
    pub fn check_chip(&'static self, wanted: Option<u32>) -> Result<()> {
        let chip = self.chip(wanted);
        let has_htp = || {
            chip >= FIRST_CHIP
                && !CHIPS_WITHOUT_HTP.contains(&chip)
                && EmulatedChip::create(self, chip, &turn()).is_ok()
        };
        match chip == self.chip(None) || has_htp() {
            true => Ok(()),
            false => {
                Err(Error::device(BACKEND, format!("the SDK has no HTP for soc_model={chip}")))
            }
        }
    }
}

/// The emulator crashes while graphs for V68 and for a later architecture are both loaded.
pub(super) struct Claim {
    is_v68: bool,
}

impl Claim {
    pub fn for_chip(soc_model: u32) -> Result<Arc<Self>> {
        Self::take(V68_CHIPS.contains(&soc_model))
    }

    pub fn take(is_v68: bool) -> Result<Arc<Self>> {
        static CURRENT: Mutex<Weak<Claim>> = Mutex::new(Weak::new());
        let mut current = CURRENT.lock();
        let claim = current.upgrade().unwrap_or_else(|| Arc::new(Self { is_v68 }));
        if claim.is_v68 != is_v68 {
            return Err(Error::device(
                BACKEND,
                "the HTP emulator crashes with graphs for V68 and for later chips loaded together; \
                 close the other sessions first, or compile all for one `soc_model`",
            ));
        }
        *current = Arc::downgrade(&claim);
        Ok(claim)
    }
}
