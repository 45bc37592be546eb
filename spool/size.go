package spool

import "github.com/walrelay/walrelay/spool/internal/store"

// SetMaxSize tells the spool of a change of Options.MaxSize.
func (s *Spool) SetMaxSize(bytes uint64) { s.fs.SetMaxSize(bytes) }

// SetLean says whether the logs must do without preallocating and reusing Pebble's log files. That saves tens of
// megabytes for each log, if Shed is called on it, and makes its syncs slower.
func (s *Spool) SetLean(lean bool) { s.fs.SetLean(lean) }

// Overhead returns the bytes that the catalog and the ballast take on disk.
func (s *Spool) Overhead() uint64 { return s.catalog.Size() + s.fs.BallastSize() }

// Allowance returns the bound on what the logs' writers add between two trims.
func (s *Spool) Allowance() *store.Allowance { return s.fs.Allowance }
