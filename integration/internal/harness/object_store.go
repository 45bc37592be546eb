package harness

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
)

// The login of every object store. No log of a relay may show the secret, which is Password.
const (
	accessKey = "walrelay"
	// Bucket is the one bucket of an object store.
	Bucket = "relay"
)

// storeEnv gives a program the login, and keeps it from asking a metadata service for another.
var storeEnv = []string{
	"AWS_ACCESS_KEY_ID=" + accessKey, "AWS_SECRET_ACCESS_KEY=" + Password, "AWS_REGION=us-east-1",
	"AWS_EC2_METADATA_DISABLED=true",
}

// findWeed returns SeaweedFS's program. It installs that if need be.
func findWeed() (path string, err error) {
	if path, err := exec.LookPath("weed"); err == nil {
		return path, nil
	}
	lock, err := lockInstalls()
	if err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, lock.Close()) }()
	prefix := filepath.Join(cacheDir(), "seaweedfs")
	path = filepath.Join(prefix, "bin", "weed")
	if ours(cacheDir()) && exec.Command(path, "version").Run() == nil {
		return path, nil
	}
	if _, err := exec.LookPath("micromamba"); err != nil {
		return "", errors.New("SeaweedFS is missing: put its program weed on the PATH, or install micromamba")
	}
	return path, installPackage(prefix, "seaweedfs")
}

// ObjectStore is a real S3 server, SeaweedFS, with one bucket.
type ObjectStore struct {
	*Process
	Endpoint
	w      *World
	client *minio.Client
}

// ObjectStore starts one, and waits until it takes objects.
func (w *World) ObjectStore() *ObjectStore {
	w.t.Helper()
	program, err := findWeed()
	w.Must(err)
	s, dir := &ObjectStore{w: w, Endpoint: w.Vacant()}, w.Dir()
	identities := w.File("s3.json", fmt.Sprintf(`{"identities": [{"name": "relay", "actions": ["Admin"],
		"credentials": [{"accessKey": %q, "secretKey": %q}]}]}`, accessKey, Password))
	args := []string{
		"server", "-ip=127.0.0.1", "-dir=" + dir, "-master.telemetry=false", "-master.volumeSizeLimitMB=2048",
		"-master.electionTimeout=200ms", "-master.heartbeatInterval=50ms", "-volume.max=32", "-volume.preStopSeconds=0",
		"-filer.localSocket=" + filepath.Join(dir, "filer"), "-s3", "-s3.config=" + identities, "-s3.iam=false",
		"-s3.localSocket=" + filepath.Join(dir, "s3"), "-s3.port.iceberg=0", fmt.Sprint("-s3.port=", s.Port()),
	}
	for _, flag := range []string{
		"master.port", "master.port.grpc", "volume.port", "volume.port.grpc", "filer.port", "filer.port.grpc", "s3.port.grpc",
	} {
		args = append(args, fmt.Sprintf("-%s=%d", flag, w.Vacant().Port()))
	}
	cmd := command(program, args...)
	cmd.Env = append(cmd.Env[:len(cmd.Env)-len(storeEnv)], "TMPDIR="+dir, "WEED_MASTER_VOLUME_GROWTH_COPY_1=1")
	s.Process = w.spawn(cmd, w.Path("seaweedfs.log"), syscall.SIGKILL)
	s.client, err = minio.New(Address(s), &minio.Options{
		Creds: credentials.NewStaticV4(accessKey, Password, ""), Region: "us-east-1", MaxRetries: 1,
	})
	w.Must(err)
	w.Eventually(func() error { return s.client.MakeBucket(context.Background(), Bucket, minio.MakeBucketOptions{}) })
	// The first write makes a volume. The server then takes no other until it has warmed up, for some 15 seconds.
	for range 2 {
		w.Eventually(func() error { return s.put("ready", []byte("ready")) })
	}
	return s
}

func (s *ObjectStore) put(name string, content []byte) error {
	_, err := s.client.PutObject(context.Background(), Bucket, name, bytes.NewReader(content), int64(len(content)),
		minio.PutObjectOptions{})
	return err
}

// Put creates or replaces an object.
func (s *ObjectStore) Put(name string, content []byte) { s.w.Must(s.put(name, content)) }

// Get returns an object's content.
func (s *ObjectStore) Get(name string) []byte {
	object, err := s.client.GetObject(context.Background(), Bucket, name, minio.GetObjectOptions{})
	s.w.Must(err)
	content, err := io.ReadAll(object)
	s.w.Must(errors.Join(err, object.Close()))
	return content
}

// Delete removes an object.
func (s *ObjectStore) Delete(name string) {
	s.w.Must(s.client.RemoveObject(context.Background(), Bucket, name, minio.RemoveObjectOptions{}))
}

// List returns the names that begin with a prefix, in order.
func (s *ObjectStore) List(prefix string) (names []string) {
	options := minio.ListObjectsOptions{Prefix: prefix, Recursive: true}
	for object := range s.client.ListObjectsIter(context.Background(), Bucket, options) {
		s.w.Must(object.Err)
		names = append(names, object.Key)
	}
	return names
}

// ArchiveFlags returns the flags for an archive under a prefix of the bucket at an endpoint.
func ArchiveFlags(e Endpoint, prefix string) []string {
	return []string{"--archive-url=s3://" + Bucket + "/" + prefix, "--archive-endpoint=http://" + Address(e)}
}

// Gateway is an endpoint that passes requests on to an object store, and can be slow or fail.
type Gateway struct {
	Endpoint
	requests atomic.Uint64
	delay    atomic.Int64
	failing  atomic.Int32
	// mute loses the answers to writes, after the store has carried them out.
	mute atomic.Int32

	mu sync.Mutex
	// stalls counts the calls of Stall that have not ended. resumed is closed once there is none.
	stalls  int
	resumed chan struct{}
}

// Gateway returns a new one for a store.
func (w *World) Gateway(store Endpoint) *Gateway {
	w.t.Helper()
	g := &Gateway{Endpoint: w.Vacant(), resumed: make(chan struct{})}
	close(g.resumed)
	transport := &http.Transport{MaxIdleConnsPerHost: 64}
	forward := &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(&url.URL{Scheme: "http", Host: Address(store)})
			r.Out.Host = r.In.Host // It is signed.
		},
		ModifyResponse: func(answer *http.Response) error {
			if g.mute.Load() > 0 && answer.Request.Method != http.MethodGet {
				return os.ErrDeadlineExceeded
			}
			return nil
		},
		Transport: transport, ErrorLog: log.New(io.Discard, "", 0),
	}
	listener, err := new(net.ListenConfig).Listen(context.Background(), "tcp", Address(g))
	w.Must(err)
	server := &http.Server{ReadHeaderTimeout: Patience, Handler: g.handler(forward)}
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) })
	w.t.Cleanup(func() {
		_ = server.Close()
		serving.Wait()
		transport.CloseIdleConnections()
	})
	return g
}

func (g *Gateway) handler(forward http.Handler) http.HandlerFunc {
	return func(answer http.ResponseWriter, request *http.Request) {
		g.requests.Add(1)
		g.mu.Lock()
		resumed := g.resumed
		g.mu.Unlock()
		select {
		case <-resumed:
		case <-request.Context().Done():
			return
		case <-time.After(Patience):
			return
		}
		time.Sleep(time.Duration(g.delay.Load()))
		if g.failing.Load() > 0 {
			http.Error(answer, "out of order", http.StatusServiceUnavailable)
			return
		}
		forward.ServeHTTP(answer, request)
	}
}

// Requests returns how many have come.
func (g *Gateway) Requests() uint64 { return g.requests.Load() }

// Delay adds some time to each request.
func (g *Gateway) Delay(d time.Duration) { g.delay.Store(int64(d)) }

// Fail answers each request with an error, until mend is called.
func (g *Gateway) Fail() (mend func()) {
	g.failing.Add(1)
	return func() { g.failing.Add(-1) }
}

// Mute has each write take effect and report an error, until mend is called.
func (g *Gateway) Mute() (mend func()) {
	g.mute.Add(1)
	return func() { g.mute.Add(-1) }
}

// Stall leaves each request waiting, until resume is called.
func (g *Gateway) Stall() (resume func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.stalls++
	if g.stalls == 1 {
		g.resumed = make(chan struct{})
	}
	return sync.OnceFunc(func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.stalls--
		if g.stalls == 0 {
			close(g.resumed)
		}
	})
}

// Restore runs walrelay restore with the relay's settings, and some more arguments.
func (r *Relay) Restore(args ...string) Result {
	r.w.t.Helper()
	if r.Conninfo != "" {
		args = append(args, "--upstream", r.Conninfo)
	}
	return r.Try(slices.Concat([]string{"restore"}, r.Flags, args)...)
}
