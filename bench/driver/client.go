package main

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"time"
)

const (
	connections = 256
	triesMax    = 20
	replyWait   = time.Minute
)

// Requests that were refused and sent again. The benchmark prints them, as they flatter no figure.
var retries atomic.Int64

// A pool takes its addresses in turn, as a load balancer would. It stands in for net/http's client, which
// costs several times as much for a request.
type pool chan *connection

type connection struct {
	address string
	socket  net.Conn
	replies *bufio.Reader
	request []byte
}

func newPool(addresses []string) pool {
	idle := make(pool, connections)
	for i := 0; i < connections && len(addresses) > 0; i++ {
		idle <- &connection{address: addresses[i%len(addresses)]}
	}
	return idle
}

// post repeats a request until it gets a 2xx, which is safe for keyed submits and for webhooks.
func (idle pool) post(path, headers string, body []byte) (err error) {
	for try := range triesMax {
		c := <-idle
		reused := c.socket != nil
		status, failure := c.post(path, headers, body)
		if failure != nil && reused { // The server has closed an idle connection.
			status, failure = c.post(path, headers, body)
		}
		idle <- c
		if failure == nil && status < 300 {
			return nil
		}
		if err = failure; failure == nil {
			err = fmt.Errorf("POST %s was answered with %d", path, status)
			if status < 500 && status != http.StatusTooManyRequests {
				break
			}
		}
		retries.Add(1)
		time.Sleep(time.Duration(try+1) * 20 * time.Millisecond)
	}
	return err
}

func (c *connection) post(path, headers string, body []byte) (status int, err error) {
	if c.socket == nil {
		if c.socket, err = net.Dial("tcp", c.address); err != nil {
			return 0, err
		}
		c.replies = bufio.NewReader(c.socket)
	}
	const head = "POST %s HTTP/1.1\r\nHost: %s\r\nContent-Type: application/json\r\nContent-Length: %d\r\n%s\r\n"
	c.request = append(fmt.Appendf(c.request[:0], head, path, c.address, len(body), headers), body...)
	c.socket.SetDeadline(time.Now().Add(replyWait))
	if _, err = c.socket.Write(c.request); err == nil {
		var reply *http.Response
		if reply, err = http.ReadResponse(c.replies, nil); err == nil {
			status = reply.StatusCode
			_, err = io.Copy(io.Discard, reply.Body)
		}
	}
	if err != nil {
		c.socket.Close()
		c.socket = nil
	}
	return status, err
}
