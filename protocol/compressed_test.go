package protocol

import (
	"bytes"
	"testing"
)

func decodeFrames(frames Frames, data []byte) (all []byte, err error) {
	for len(data) > 0 {
		size, plain, err := FrameSize(data)
		if err != nil || size > len(data) {
			return nil, malformed("test")
		}
		content := make([]byte, plain)
		if err := frames.Decode(content, data[:size]); err != nil {
			return nil, err
		}
		all, data = append(all, content...), data[size:]
	}
	return all, nil
}

func FuzzFrames(f *testing.F) {
	frames := NewFrames()
	f.Add([]byte("short"))
	f.Add(bytes.Repeat([]byte("more than one frame "), MaxFrame/10))
	f.Add(frames.Append(nil, bytes.Repeat([]byte("a frame "), 100)))
	f.Fuzz(func(t *testing.T, data []byte) {
		_, _ = decodeFrames(frames, data) // It must not panic.
		if again, err := decodeFrames(frames, frames.Append(nil, data)); err != nil || !bytes.Equal(again, data) {
			t.Errorf("%d bytes came back as %d: %v", len(data), len(again), err)
		}
	})
}

func TestADamagedFrameIsRefused(t *testing.T) {
	frames, plain := NewFrames(), bytes.Repeat([]byte("some text "), 100)
	frame := frames.Append(nil, plain)
	for at := range frame {
		damaged := bytes.Clone(frame)
		damaged[at] ^= 0x11
		if got, err := decodeFrames(frames, damaged); err == nil && !bytes.Equal(got, plain) {
			t.Errorf("damage at %d gives other content", at)
		}
	}
}
