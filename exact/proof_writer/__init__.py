"""Writes certificates. Nothing here has to be trusted, since each is rechecked before it leaves."""

from exact.proof_writer.draft import Draft
from exact.proof_writer.lp import write_certificate
from exact.proof_writer.packing import claim_in, packed

__all__ = ["Draft", "claim_in", "packed", "write_certificate"]
