package feedlog

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/minio/minlz"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/internal/store"
)

const (
	// frameSize is where a stage's frame is cut. It is small, since a sender whose consumer does not read holds one.
	frameSize      = 16 << 10
	frameHeaderLen = 8
	// stageBuffer is how many bytes of frames are written at once.
	stageBuffer = 128 << 10
)

var errDamagedFrame = errors.New("a staged transaction's file is damaged")

// Stage has the messages of a streamed transaction, in a file beside the log. Nothing depends on that file: it is never
// synced, and the upstream sends an open transaction again on each connection. It is safe for concurrent use.
type Stage struct {
	XID protocol.XID

	log  *Log
	path string
	// size is where its written frames end.
	size atomic.Int64
	// commit is the position of its commit, once that has come.
	commit atomic.Uint64
	lost   atomic.Bool

	// users counts the writer and the readers that have joined. It is under the lock of the log's stages.
	users int
	// open says that the writer has yet to end it. It is under the same lock.
	open bool
}

// Commit returns the position at which the transaction has committed, or zero.
func (s *Stage) Commit() protocol.LSN { return protocol.LSN(s.commit.Load()) }

// Lost reports whether the stage was given up before all of its readers had all of it.
func (s *Stage) Lost() bool { return s.lost.Load() }

// StageWriter appends entries to stages, one stage at a time. It holds no file between calls.
type StageWriter struct {
	// entries are those that are in no frame yet, and frames the frames that are not written yet.
	entries, frames []byte
}

// Add adds a message, or a piece of one. It cuts one that is divisible into pieces, and does not keep the data.
func (w *StageWriter) Add(s *Stage, e Entry, divisible bool) error {
	for rest := e.Data; len(rest) > 0; e.Size = 0 {
		n := len(rest)
		if divisible {
			n = min(n, frameSize)
		}
		e.Data, rest = rest[:n], rest[n:]
		w.entries = appendMessage(w.entries, e)
		if len(w.entries) < frameSize {
			continue
		}
		if err := w.cutFrame(); err != nil {
			return err
		}
		if len(w.frames) >= stageBuffer {
			if _, err := w.Flush(s); err != nil {
				return err
			}
		}
	}
	return nil
}

func (w *StageWriter) cutFrame() error {
	at := len(w.frames)
	w.frames = slices.Grow(w.frames, frameHeaderLen+minlz.MaxEncodedLen(len(w.entries)))[:at+frameHeaderLen]
	frames, err := minlz.AppendEncoded(w.frames, w.entries, minlz.LevelFastest)
	if err != nil {
		return fmt.Errorf("stage a transaction: %w", err)
	}
	body := frames[at+frameHeaderLen:]
	binary.BigEndian.PutUint32(frames[at:], uint32(len(body)))
	binary.BigEndian.PutUint32(frames[at+4:], crc32.Checksum(body, store.Castagnoli))
	w.frames, w.entries = frames, w.entries[:0]
	return nil
}

// Flush writes all that was added, and returns where the stage then ends. Call it before adding to another stage.
func (w *StageWriter) Flush(s *Stage) (end int64, err error) {
	if len(w.entries) > 0 {
		err = w.cutFrame()
	}
	if err != nil || len(w.frames) == 0 {
		return s.size.Load(), err
	}
	volume, n := s.log.db.Volume, int64(len(w.frames))
	volume.Allowance.Take(len(w.frames))
	f, err := volume.OpenReadWrite(s.path, vfs.WriteCategoryUnspecified)
	if err == nil {
		_, err = f.WriteAt(w.frames, s.size.Load())
		err = errors.Join(err, f.Close())
	}
	if err != nil {
		return 0, fmt.Errorf("stage a transaction: %w", err)
	}
	w.frames = w.frames[:0]
	s.log.stages.size.Add(n)
	return s.size.Add(n), nil
}

// StageReader reads some of a stage's frames. It goes on working if the stage is lost meanwhile.
type StageReader struct {
	file     vfs.File
	at, till int64
}

// Read opens the frames between two of the ends that Flush has returned. The reader must be closed.
func (s *Stage) Read(from, to int64) (*StageReader, error) {
	file, err := s.log.db.Volume.Open(s.path)
	if err != nil {
		return nil, fmt.Errorf("read a staged transaction: %w", err)
	}
	return &StageReader{file: file, at: from, till: to}, nil
}

// More reports whether there is a further frame.
func (r *StageReader) More() bool { return r.at < r.till }

// frameBuffers has the storage for reading one frame, so that no reader holds any while it waits.
var frameBuffers = sync.Pool{New: func() any { return new(frameBuffer) }}

type frameBuffer struct{ stored, plain []byte }

// Next calls use with each entry of the next frame. It may change the entry's data, which is valid during the call.
func (r *StageReader) Next(use func(Entry) error) error {
	buf, _ := frameBuffers.Get().(*frameBuffer)
	defer frameBuffers.Put(buf)
	if err := r.load(buf); err != nil {
		return fmt.Errorf("read a staged transaction: %w", err)
	}
	for rest := buf.plain; len(rest) > 0; {
		e, after, err := decodeEntry(rest, nil)
		if err != nil {
			return errDamagedFrame
		}
		if err := use(e); err != nil {
			return err
		}
		rest = after
	}
	return nil
}

func (r *StageReader) load(buf *frameBuffer) (err error) {
	var header [frameHeaderLen]byte
	if _, err := r.file.ReadAt(header[:], r.at); err != nil {
		return err
	}
	size := int64(binary.BigEndian.Uint32(header[:]))
	if r.at+frameHeaderLen+size > r.till {
		return errDamagedFrame
	}
	buf.stored = slices.Grow(buf.stored[:0], int(size))[:size]
	if _, err := r.file.ReadAt(buf.stored, r.at+frameHeaderLen); err != nil {
		return err
	}
	if crc32.Checksum(buf.stored, store.Castagnoli) != binary.BigEndian.Uint32(header[4:]) {
		return errDamagedFrame
	}
	r.at += frameHeaderLen + size
	buf.plain, err = minlz.Decode(buf.plain[:cap(buf.plain)], buf.stored)
	return err
}

// Close releases the file.
func (r *StageReader) Close() { _ = r.file.Close() }
