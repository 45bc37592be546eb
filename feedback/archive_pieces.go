package feedback

import "time"

const (
	// manyPieces is how many small pieces are worth a merge, whatever their size.
	manyPieces = 16
	// maxPieceAge bounds the time that one merged piece covers, and so how long it outlives archive.retain.
	maxPieceAge = 10 * time.Minute
)

// Piece is one of the archive's last objects of a log.
type Piece struct {
	// Size is its bytes before compression.
	Size uint64
	// Age is how long ago its first byte was received.
	Age time.Duration
}

// PiecesToMerge returns how many of a log's last pieces the next upload is to replace. A log goes to the archive every
// second, and reading so many small objects back would be slow. full is the size of a piece that needs no merge.
//
// A piece is merged only with others that are together at least as large, so a byte is uploaded only a few times.
func PiecesToMerge(last []Piece, full uint64) (count int) {
	var sum, largest uint64
	for n := 1; n <= len(last); n++ {
		piece := last[len(last)-n]
		if piece.Size >= full/2 || piece.Age > maxPieceAge {
			break
		}
		sum, largest = sum+piece.Size, max(largest, piece.Size)
		if largest <= sum/2 && (n >= manyPieces || sum >= full/2) {
			count = n
		}
	}
	return count
}
