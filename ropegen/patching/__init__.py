"""Puts variants into a loaded model. Named so that it cannot hide `ropegen.patch`."""
