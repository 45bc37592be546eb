package catalog

import (
	"reflect"
	"testing"

	"github.com/walrelay/walrelay/feedback"
)

// TestRolesOfEarlierReleasesLoad also shows that each role is the same after it was stored again.
func TestRolesOfEarlierReleasesLoad(t *testing.T) {
	role := func(state feedback.RoleState, lineage uint64, generation uint32, mustEvict bool) feedback.Role {
		return feedback.Role{State: state, Lineage: lineage, Generation: generation, MustEvict: mustEvict}
	}
	const promoted = `{"lineage":7,"generation":1,"former_name":"m"`
	const mirror = `{"lineage":7,"generation":1,"copy":{"name":"m","of":"walrelay"`
	c := memCatalog(t)
	for stored, want := range map[string]feedback.Role{
		`{}`:                            role(feedback.RoleNew, 0, 0, false),
		`{"lineage":7}`:                 role(feedback.RoleSingle, 7, 0, false),
		`{"lineage":7,"mirrored":true}`: role(feedback.RolePaired, 7, 0, false),
		`{"lineage":7,"mirrored":true,"replaced":true}`: role(feedback.RoleReplaced, 7, 0, false),
		`{"lineage":7,"mirrored":true,"outdated":true}`: role(feedback.RoleOutdated, 7, 0, false),
		`{"copy":{"name":"m"}}`:                         role(feedback.RoleEmptyMirror, 0, 0, false),
		mirror + `}}`:                                   role(feedback.RolePartialMirror, 7, 1, false),
		mirror + `,"complete":true}}`:                   role(feedback.RoleCompleteMirror, 7, 1, false),
		promoted + `}`:                                  role(feedback.RoleSingle, 7, 1, true),
		promoted + `,"alone":true,"mirrored":true}`:     role(feedback.RolePaired, 7, 1, false),
	} {
		var list changeList
		list.put(roleKey, []byte(stored))
		must(t, c.commit(list))
		loaded, err := c.Role()
		must(t, err)
		must(t, c.PutRole(loaded))
		again, err := c.Role()
		must(t, err)
		if loaded.Role != want || (loaded.Copy != nil) != want.State.Mirror() || !reflect.DeepEqual(again, loaded) {
			t.Errorf("%s: loaded %+v, and then %+v; want %+v", stored, loaded, again, want)
		}
	}
}
