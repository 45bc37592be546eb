package store

import (
	"bytes"
	"fmt"
	"hash/crc32"
	"strings"
	"testing"
)

func FuzzSeal(f *testing.F) {
	f.Add([]byte("000002.log 99 00000007\nMANIFEST-000001 0 00000000\n"), uint16(3))
	f.Add([]byte("000002.log -1 00000007\n"), uint16(600))
	f.Add([]byte(strings.Repeat(strings.Repeat("\xff", 24)+" 1 1\n", maxStamps)), uint16(0))
	f.Fuzz(func(t *testing.T, lines []byte, at uint16) {
		// The fuzzer would not find the checksum.
		content := fmt.Appendf(bytes.Clone(lines), "%08x\n", crc32.Checksum(lines, Castagnoli))
		content = append(content, make([]byte, max(0, sealSize-len(content)))...)
		stamps, valid := decodeSeal(content)
		if !valid {
			return
		}
		for _, st := range stamps {
			if st.fits(nil) && st.length != 0 {
				t.Errorf("an empty file fits %+v", st)
			}
		}
		if !bytes.Equal(encodeSeal(nil, stamps), content) {
			t.Errorf("read as %+v", stamps)
		}
		content[at%sealSize] ^= 1 << (at / sealSize % 8)
		if stamps, valid := decodeSeal(content); valid {
			t.Errorf("with a flipped bit it was read as %+v", stamps)
		}
	})
}
