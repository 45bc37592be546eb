package protocol

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5/pgtype"
)

// firstUserOID is the lowest OID that PostgreSQL's source does not assign to a built-in type.
const firstUserOID = 10000

// shaped maps each setting that changes how values are written as text to the built-in types that it affects, with
// their arrays and ranges.
var shaped = map[string][]uint32{
	"bytea_output":          {pgtype.ByteaOID, pgtype.ByteaArrayOID},
	"datestyle":             slices.Concat(dateTypes, zonedTypes),
	"timezone":              zonedTypes,
	"intervalstyle":         {pgtype.IntervalOID, pgtype.IntervalArrayOID},
	"extra_float_digits":    floatTypes,
	"lc_monetary":           {790, 791}, // money
	"search_path":           nameTypes,
	"quote_all_identifiers": nameTypes,
}

var (
	dateTypes = []uint32{
		pgtype.DateOID, pgtype.DateArrayOID, pgtype.DaterangeOID, pgtype.DaterangeArrayOID,
		pgtype.DatemultirangeOID, pgtype.DatemultirangeArrayOID,
		pgtype.TimestampOID, pgtype.TimestampArrayOID, pgtype.TsrangeOID, pgtype.TsrangeArrayOID,
		pgtype.TsmultirangeOID, pgtype.TsmultirangeArrayOID,
	}
	zonedTypes = []uint32{
		pgtype.TimestamptzOID, pgtype.TimestamptzArrayOID, pgtype.TstzrangeOID, pgtype.TstzrangeArrayOID,
		pgtype.TstzmultirangeOID, pgtype.TstzmultirangeArrayOID,
	}
	floatTypes = []uint32{
		pgtype.Float4OID, pgtype.Float4ArrayOID, pgtype.Float8OID, pgtype.Float8ArrayOID,
		pgtype.PointOID, pgtype.PointArrayOID, pgtype.LsegOID, pgtype.LsegArrayOID,
		pgtype.PathOID, pgtype.PathArrayOID, pgtype.BoxOID, pgtype.BoxArrayOID,
		pgtype.PolygonOID, pgtype.PolygonArrayOID, pgtype.LineOID, pgtype.LineArrayOID,
		pgtype.CircleOID, pgtype.CircleArrayOID,
	}
	// nameTypes are regclass and the other OID alias types, with their arrays.
	nameTypes = []uint32{
		24, 1008, 2202, 2203, 2204, 2205, 2206, 2207, 2208, 2209, 2210, 2211,
		3734, 3735, 3769, 3770, 4089, 4090, 4096, 4097, 4191, 4192,
	}
)

// OtherText compares the settings of two sessions, and returns the names of those that can make them write a value
// differently. It ignores client_encoding, and a setting whose value is not known for both sessions.
func OtherText(a, b map[string]string) (settings []string) {
	for _, name := range slices.Sorted(maps.Keys(shaped)) {
		ours, known := a[name]
		theirs, alsoKnown := b[name]
		if known && alsoKnown && effect(name, ours) != effect(name, theirs) {
			settings = append(settings, name)
		}
	}
	return settings
}

// effect returns a text that is the same for values of a setting that give the same output.
func effect(setting, value string) string {
	switch setting {
	case "datestyle":
		if strings.HasPrefix(strings.ToUpper(value), "ISO") { // The order of day and month is then for input only.
			return "ISO"
		}
	case "extra_float_digits":
		// Every positive value gives the shortest exact text.
		if digits, err := strconv.Atoi(value); err == nil && digits > 0 {
			return "1"
		}
	case "timezone":
		return strings.TrimPrefix(strings.ToUpper(value), "ETC/")
	case "search_path":
		if value == `""` {
			return ""
		}
	}
	return value
}

// Shapes reports whether a setting can change how values of a type are written. For a type that is not built in, any
// setting can.
func Shapes(setting string, typeOID uint32) bool {
	return typeOID >= firstUserOID || slices.Contains(shaped[setting], typeOID)
}
