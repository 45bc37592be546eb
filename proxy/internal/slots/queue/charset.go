package queue

import (
	"bytes"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/charmap"

	"github.com/walrelay/walrelay/protocol"
)

// charset turns a feed's text into UTF-8. The zero charset takes the text for UTF-8 already.
type charset struct {
	encoding encoding.Encoding
	// opaque says that only the encoding's ASCII characters can be converted.
	opaque bool
}

// charsets go by PostgreSQL's names. The East Asian ones are left as they are, since
// tables for them differ in characters that would not come back the same.
var charsets = map[string]charset{
	"LATIN1": {encoding: charmap.ISO8859_1}, "LATIN2": {encoding: charmap.ISO8859_2},
	"LATIN3": {encoding: charmap.ISO8859_3}, "LATIN4": {encoding: charmap.ISO8859_4},
	"LATIN5": {encoding: charmap.ISO8859_9}, "LATIN6": {encoding: charmap.ISO8859_10},
	"LATIN7": {encoding: charmap.ISO8859_13}, "LATIN8": {encoding: charmap.ISO8859_14},
	"LATIN9": {encoding: charmap.ISO8859_15}, "LATIN10": {encoding: charmap.ISO8859_16},
	"ISO_8859_5": {encoding: charmap.ISO8859_5}, "ISO_8859_6": {encoding: charmap.ISO8859_6},
	"ISO_8859_7": {encoding: charmap.ISO8859_7}, "ISO_8859_8": {encoding: charmap.ISO8859_8},
	"KOI8R": {encoding: charmap.KOI8R}, "WIN866": {encoding: charmap.CodePage866},
	"WIN874": {encoding: charmap.Windows874}, "WIN1250": {encoding: charmap.Windows1250},
	"WIN1251": {encoding: charmap.Windows1251}, "WIN1252": {encoding: charmap.Windows1252},
	"WIN1253": {encoding: charmap.Windows1253}, "WIN1254": {encoding: charmap.Windows1254},
	"WIN1255": {encoding: charmap.Windows1255}, "WIN1256": {encoding: charmap.Windows1256},
	"WIN1257": {encoding: charmap.Windows1257}, "WIN1258": {encoding: charmap.Windows1258},

	"KOI8U": {opaque: true}, "EUC_CN": {opaque: true}, "EUC_JP": {opaque: true}, "EUC_JIS_2004": {opaque: true},
	"EUC_KR": {opaque: true}, "EUC_TW": {opaque: true}, "MULE_INTERNAL": {opaque: true}, "BIG5": {opaque: true},
	"GB18030": {opaque: true}, "GBK": {opaque: true}, "JOHAB": {opaque: true}, "SJIS": {opaque: true},
	"SHIFT_JIS_2004": {opaque: true}, "UHC": {opaque: true},
}

// decode converts text, and reports whether the result is valid UTF-8 that stands for the same characters.
func (c charset) decode(data []byte) (text string, valid bool) {
	switch {
	case c.opaque:
		return string(data), !bytes.ContainsFunc(data, func(r rune) bool { return r >= utf8.RuneSelf })
	case c.encoding == nil:
		return string(data), utf8.Valid(data)
	}
	decoded, err := c.encoding.NewDecoder().Bytes(data)
	return string(decoded), err == nil && !bytes.ContainsRune(decoded, utf8.RuneError)
}

func (c charset) name(name string) string {
	text, _ := c.decode([]byte(name))
	return strings.ToValidUTF8(text, string(utf8.RuneError))
}

func (c charset) qualified(name protocol.QualifiedName) protocol.QualifiedName {
	return protocol.QualifiedName{Schema: c.name(name.Schema), Name: c.name(name.Name)}
}
