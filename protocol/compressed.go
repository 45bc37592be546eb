package protocol

import (
	"encoding/binary"
	"fmt"
	"runtime"
	"slices"

	"github.com/klauspost/compress/zstd"
)

// A relay can send its side of a connection to another relay in frames. Each has its stored length, its plain length,
// both in four bytes, and then its content. That is compressed with zstd, unless the two lengths are the same.
//
// A frame refers to no earlier one. So a connection holds no memory for compression between two writes, however many
// connections there are.
const (
	frameHeaderLen = 8
	// MaxFrame is the longest plain content of a frame.
	MaxFrame = 256 << 10
	// minCompressed is the shortest content that is worth the time.
	minCompressed = 200
	// maxCoders is how many frames are compressed at once, and how many are decompressed. Each coder takes about 1 MB.
	maxCoders = 4
)

// Frames encodes and decodes frames. It is safe for concurrent use.
type Frames struct {
	encoder *zstd.Encoder
	decoder *zstd.Decoder
}

// NewFrames returns a coder, of which a program needs only one.
func NewFrames() Frames {
	coders := min(runtime.GOMAXPROCS(0), maxCoders)
	// Only an invalid option fails.
	encoder, _ := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(coders),
		zstd.WithWindowSize(MaxFrame))
	decoder, _ := zstd.NewReader(nil, zstd.WithDecoderConcurrency(coders), zstd.WithDecoderMaxMemory(MaxFrame))
	return Frames{encoder: encoder, decoder: decoder}
}

// Append appends the frames for some bytes.
func (f Frames) Append(dst, data []byte) []byte {
	for plain := range slices.Chunk(data, MaxFrame) {
		at := len(dst) + frameHeaderLen
		dst = append(dst, make([]byte, frameHeaderLen)...)
		if len(plain) >= minCompressed {
			dst = f.encoder.EncodeAll(plain, dst)
		}
		if stored := len(dst) - at; stored == 0 || stored >= len(plain) {
			dst = append(dst[:at], plain...)
		}
		binary.BigEndian.PutUint32(dst[at-frameHeaderLen:], uint32(len(dst)-at))
		binary.BigEndian.PutUint32(dst[at-frameHeaderLen/2:], uint32(len(plain)))
	}
	return dst
}

// FrameSize returns how many bytes the frame at the beginning of data takes, and how many it stands for. If its header
// is not whole, it returns the size of that.
func FrameSize(data []byte) (size, plain int, err error) {
	if len(data) < frameHeaderLen {
		return frameHeaderLen, 0, nil
	}
	stored, whole := binary.BigEndian.Uint32(data), binary.BigEndian.Uint32(data[frameHeaderLen/2:])
	if stored == 0 || stored > whole || whole > MaxFrame {
		return 0, 0, malformed("compressed")
	}
	return frameHeaderLen + int(stored), int(whole), nil
}

// Decode fills plain with the content of a whole frame. Their lengths must be those that FrameSize has returned.
func (f Frames) Decode(plain, frame []byte) error {
	stored := frame[frameHeaderLen:]
	if len(stored) == len(plain) {
		copy(plain, stored)
		return nil
	}
	decoded, err := f.decoder.DecodeAll(stored, plain[:0])
	switch {
	case err != nil:
		return fmt.Errorf("%w: %w", malformed("compressed"), err)
	case len(decoded) != len(plain):
		return malformed("compressed")
	case &decoded[0] != &plain[0]: // The decoder wanted room to spare.
		copy(plain, decoded)
	}
	return nil
}
