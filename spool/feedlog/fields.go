package feedlog

import "encoding/binary"

// fields reads the fields of a binary record in order. Once the input is too short for one,
// short is set and every further field is zero, so a decoder checks only once, at its end.
type fields struct {
	rest  []byte
	short bool
}

// take returns the next n bytes, which refer to the input.
func (f *fields) take(n uint64) []byte {
	if n > uint64(len(f.rest)) {
		f.rest, f.short = nil, true
		return nil
	}
	taken := f.rest[:n:n]
	f.rest = f.rest[n:]
	return taken
}

func (f *fields) uint8() byte {
	if b := f.take(1); b != nil {
		return b[0]
	}
	return 0
}

func (f *fields) uint64() uint64 {
	if b := f.take(8); b != nil {
		return binary.BigEndian.Uint64(b)
	}
	return 0
}

func (f *fields) uvarint() uint64 {
	value, n := binary.Uvarint(f.rest)
	if n <= 0 {
		f.rest, f.short = nil, true
		return 0
	}
	f.rest = f.rest[n:]
	return value
}

// sized reads what appendSized wrote.
func (f *fields) sized() []byte { return f.take(f.uvarint()) }

// appendSized appends data with its length before it.
func appendSized(dst, data []byte) []byte {
	return append(binary.AppendUvarint(dst, uint64(len(data))), data...)
}
