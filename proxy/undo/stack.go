package undo

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
)

// sizeLen is the length of the size that follows each record.
const sizeLen = 8

// Stack keeps records in a temporary file that has no name, so that nothing is left of it however the process ends.
type Stack struct {
	file *os.File
	out  *bufio.Writer
	end  int64
}

// NewStack creates a stack in the directory for temporary files.
func NewStack() (*Stack, error) {
	file, err := os.CreateTemp("", "walrelay-undo-")
	if err != nil {
		return nil, inTemporaryFile(err)
	}
	if err := os.Remove(file.Name()); err != nil {
		return nil, inTemporaryFile(errors.Join(err, file.Close()))
	}
	return &Stack{file: file, out: bufio.NewWriterSize(file, 64<<10)}, nil
}

func inTemporaryFile(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("could not use a temporary file in TMPDIR: %w", err)
}

// Close frees the file.
func (s *Stack) Close() { _ = s.file.Close() } // Its content is no longer wanted.

// Push adds a record, and returns the place by which At finds it.
func (s *Stack) Push(record []byte) (at int64, _ error) {
	_, _ = s.out.Write(record) // The writer keeps an error, and the next Write returns it.
	_, err := s.out.Write(binary.BigEndian.AppendUint64(nil, uint64(len(record))))
	s.end += int64(len(record)) + sizeLen
	return s.end, inTemporaryFile(err)
}

// At returns a record.
func (s *Stack) At(at int64) ([]byte, error) {
	if at > s.end-int64(s.out.Buffered()) {
		if err := s.out.Flush(); err != nil {
			return nil, inTemporaryFile(err)
		}
	}
	var size [sizeLen]byte
	if _, err := s.file.ReadAt(size[:], at-sizeLen); err != nil {
		return nil, inTemporaryFile(err)
	}
	n := binary.BigEndian.Uint64(size[:])
	if n > uint64(at-sizeLen) {
		return nil, errSpoiled
	}
	record := make([]byte, n)
	_, err := s.file.ReadAt(record, at-sizeLen-int64(n))
	return record, inTemporaryFile(err)
}

// Unwind writes all records, the last one first.
func (s *Stack) Unwind(w io.Writer) error {
	for at := s.end; at > 0; {
		record, err := s.At(at)
		if err == nil {
			_, err = w.Write(record)
		}
		if err != nil {
			return err
		}
		at -= int64(len(record)) + sizeLen
	}
	return nil
}
