package feedlog

// This file lets package feedlog_test reach the internals that it checks.

const (
	BlockSize          = blockSize
	MaxWholeEntry      = maxWholeEntry
	MinDefinitionsFile = minDefinitionsFile
	DefinitionsPrefix  = definitionsPrefix
)

var EncodeMessages = encodeMessages

// DefinitionsSize returns the bytes that the files of definitions take on disk.
func (l *Log) DefinitionsSize() uint64 { return l.definitions.size() }

// LoseEnd puts the log into the state that damage leaves when it keeps a half-written item from being discarded.
func (l *Log) LoseEnd() {
	l.endUnknown.Store(true)
	l.publish(func(v *View) { v.End++ })
}

// InLargeItem reports whether the reader is in an item that has blocks of its own.
func (r *Reader) InLargeItem() bool { return !r.at.whole() }
