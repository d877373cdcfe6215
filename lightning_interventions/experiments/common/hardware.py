"""The `hardware` group of a config. It imports torch only when a device is claimed."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from lightning_interventions.errors import InterventionError
from lightning_interventions.strategy.devices.policy import DevicePolicy, implied_policy

from .config import Count, Section

if TYPE_CHECKING:
    from lightning_interventions.strategy.devices.hardware import Hardware


class HardwareConfig(Section):
    kind: Literal["auto", "any", "cpu", "policy"]
    devices: Count
    policy: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _policy_applies(self) -> Self:
        if self.kind == "policy":
            self.device_policy()
        elif self.policy:
            raise InterventionError("hardware.policy applies only with hardware.kind=policy: set that too.")
        return self

    def device_policy(self) -> DevicePolicy | None:
        """The policy that this group names, or that it implies on this host."""
        if self.kind != "policy":
            return implied_policy(self.kind, self.devices)
        try:
            return DevicePolicy(**self.policy or {}, count=self.devices)
        except TypeError as error:
            raise InterventionError(f"hardware.policy takes devices, model, host and memory_gib ({error}).") from error

    def claim(self) -> "Hardware":
        """Wait for the devices, and take them for this process."""
        from lightning_interventions.strategy.devices.hardware import claim_hardware

        return claim_hardware(self.device_policy() or self.kind, self.devices)


class OneDeviceConfig(HardwareConfig):
    devices: Annotated[int, Field(ge=1, le=1, description="1, since this command trains on one device")]
