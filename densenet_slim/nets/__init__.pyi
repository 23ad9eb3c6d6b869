"""Type stubs for a checkout, where `_checkout_finder` loads this package from the root's nets/."""
