package protocol

// DescribePgoutputItem is the ItemDescriber for pgoutput.
func DescribePgoutputItem(header ItemHeader, lsn LSN, message []byte) (ItemHeader, error) {
	m, err := ParseOutput(message)
	if err != nil {
		return ItemHeader{}, err
	}
	first, begins := header.Position == 0, m.Position != 0
	switch {
	case first != begins:
		return ItemHeader{}, malformed("pgoutput")
	case m.Kind == OutBegin:
		header = ItemHeader{Transaction: true, Position: m.Position, FirstLSN: lsn, Empty: true}
		header.XID, header.Committed = ParseBegin(message)
	case begins:
		header = ItemHeader{Position: m.Position, FirstLSN: m.Position}
	case m.Kind == OutOrigin:
		// A walsender gives the first LSN to this message, and none to the Begin before it.
		header.Replicated, header.Origin, header.FirstLSN = true, ParseOrigin(message), lsn
		header.Empty = false
	case m.Kind != OutCommit:
		header.Empty = false
	}
	header.End = m.End
	return header, nil
}
