package queue

import (
	"encoding/binary"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5/pgtype"
)

// maxDimensions is PostgreSQL's limit for an array.
const maxDimensions = 6

// fromBinary returns the text of a value in binary format, for the types that pgx converts without loss.
func (d decoder) fromBinary(oid uint32, data []byte) (text string, known bool) {
	t, known := d.builtin.TypeForOID(oid)
	if !known {
		return "", false
	}
	// pgx drops the scale of a zero. Its fields are the number of digits, the weight, the sign and the scale.
	if oid == pgtype.NumericOID && len(data) == 8 && data[4] == 0 {
		return fmt.Sprintf("%.*f", int(binary.BigEndian.Uint16(data[6:])), 0.0), true
	}
	switch oid {
	case pgtype.TextOID, pgtype.VarcharOID, pgtype.BPCharOID, pgtype.NameOID, pgtype.JSONOID, pgtype.XMLOID:
		return d.charset.decode(data)
	case pgtype.JSONBOID: // A version comes before its text.
		return d.charset.decode(data[min(1, len(data)):])
	case pgtype.BoolOID, pgtype.Int2OID, pgtype.Int4OID, pgtype.Int8OID, pgtype.OIDOID,
		pgtype.Float4OID, pgtype.Float8OID, pgtype.NumericOID, pgtype.ByteaOID, pgtype.UUIDOID,
		pgtype.BitOID, pgtype.VarbitOID, pgtype.InetOID, pgtype.CIDROID,
		pgtype.MacaddrOID, pgtype.DateOID, pgtype.TimeOID, pgtype.TimestampOID, pgtype.TimestamptzOID:
		value, err := t.Codec.DecodeValue(d.builtin, oid, pgtype.BinaryFormatCode, data)
		if err != nil {
			return "", false
		}
		switch value.(type) {
		case pgtype.InfinityModifier, float32, float64: // pgx would write 1e300 with all its zeros.
			return fmt.Sprint(value), true
		}
		encoded, err := d.builtin.Encode(oid, pgtype.TextFormatCode, value, []byte{})
		return string(encoded), err == nil
	case pgtype.IntervalOID:
		return intervalText(data)
	}
	if array, is := t.Codec.(*pgtype.ArrayCodec); is {
		return d.arrayText(array.ElementType.OID, data)
	}
	return "", false
}

// intervalText gives each field its sign, which makes it mean the same under every IntervalStyle.
func intervalText(data []byte) (text string, known bool) {
	if len(data) != 16 {
		return "", false
	}
	sign, micros := '+', binary.BigEndian.Uint64(data)
	if int64(micros) < 0 {
		sign, micros = '-', -micros
	}
	months, days := int32(binary.BigEndian.Uint32(data[12:])), int32(binary.BigEndian.Uint32(data[8:]))
	seconds := micros / 1e6
	return fmt.Sprintf("%+d mons %+d days %c%02d:%02d:%02d.%06d",
		months, days, sign, seconds/3600, seconds/60%60, seconds%60, micros%1e6), true
}

func (d decoder) arrayText(element uint32, data []byte) (text string, known bool) {
	a := arrayReader{decoder: d, element: element, data: data, valid: true}
	dimensions := a.int()
	a.int() // Whether it has a NULL.
	a.int() // The element type.
	if dimensions <= 0 || dimensions > maxDimensions {
		return "{}", a.valid && dimensions == 0
	}
	lengths, bounds, shifted := make([]int, dimensions), "", false
	for i := range lengths {
		length, lower := a.int(), a.int()
		lengths[i], shifted = length, shifted || lower != 1
		bounds += fmt.Sprintf("[%d:%d]", lower, lower+length-1)
	}
	if shifted {
		a.text.WriteString(bounds + "=")
	}
	a.dimension(lengths)
	return a.text.String(), a.valid
}

// arrayReader turns an array in binary format into text. Once it is not valid it reads zeros.
type arrayReader struct {
	decoder
	element uint32
	data    []byte
	valid   bool
	text    strings.Builder
}

var elementEscaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`)

func (a *arrayReader) int() (n int) {
	a.valid = a.valid && len(a.data) >= 4
	if a.valid {
		n, a.data = int(int32(binary.BigEndian.Uint32(a.data))), a.data[4:]
	}
	return n
}

func (a *arrayReader) dimension(lengths []int) {
	a.text.WriteByte('{')
	for i := 0; i < lengths[0] && a.valid; i++ {
		if i > 0 {
			a.text.WriteByte(',')
		}
		if len(lengths) > 1 {
			a.dimension(lengths[1:])
		} else if size := a.int(); size < 0 {
			a.text.WriteString("NULL")
		} else if !a.valid || size > len(a.data) {
			a.valid = false
		} else {
			var text string
			text, a.valid = a.fromBinary(a.element, a.data[:size])
			a.text.WriteString(`"` + elementEscaper.Replace(text) + `"`)
			a.data = a.data[size:]
		}
	}
	a.text.WriteByte('}')
}
