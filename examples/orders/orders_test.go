package main

import (
	"encoding/json"
	"net"
	"net/http"
	"net/url"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postern-outbox/postern/broker/brokertest"
	"github.com/postern-outbox/postern/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestOnlyAnUnpaidOrderExpires(t *testing.T) {
	ctx, pool := t.Context(), testenv.Connect(t, testenv.Database(t))
	s, err := newShop(ctx, pool, 24*time.Hour)
	require.NoError(t, err)
	paid, err := s.place(ctx, "teapot")
	require.NoError(t, err)
	unpaid, err := s.place(ctx, "kettle")
	require.NoError(t, err)
	require.NoError(t, s.pay(ctx, paid))

	require.Len(t, brokertest.Drain(t, pool, brokertest.Config{}, s.expiry()), 1, "the payment cancelled its timer")
	brokertest.Drain(t, pool, brokertest.Config{}, s.warehouse())

	require.ErrorIs(t, s.pay(ctx, unpaid), errNotOpen)
	for order, want := range map[int64]string{
		paid:   `{"id": 1, "item": "teapot", "status": "paid", "warehouse": ["reserved", "shipped"]}`,
		unpaid: `{"id": 2, "item": "kettle", "status": "expired", "warehouse": ["reserved", "restocked"]}`,
	} {
		got, err := s.describe(ctx, order)
		require.NoError(t, err)
		require.JSONEq(t, want, got)
	}
}

func TestTheServiceShipsAPaidOrder(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	databaseURL, stopped := testenv.Database(t), make(chan error)
	go func() { stopped <- run(t.Context(), databaseURL, listener, time.Hour) }()
	t.Cleanup(func() { require.NoError(t, <-stopped) })

	client, orders := &http.Client{Timeout: time.Minute}, "http://"+listener.Addr().String()+"/orders"
	post := func(path, item string) int {
		response, err := client.PostForm(orders+path, url.Values{"item": {item}})
		require.NoError(t, err)
		defer response.Body.Close()
		return response.StatusCode
	}
	require.Equal(t, http.StatusBadRequest, post("", ""))
	require.Equal(t, http.StatusOK, post("", "teapot"))
	require.Equal(t, http.StatusOK, post("/1/payment", ""))
	require.Equal(t, http.StatusConflict, post("/1/payment", ""))

	require.EventuallyWithT(t, func(t *assert.CollectT) {
		response, err := client.Get(orders + "/1")
		require.NoError(t, err)
		defer response.Body.Close()
		var order struct{ Warehouse []string }
		require.NoError(t, json.NewDecoder(response.Body).Decode(&order))
		require.Equal(t, []string{"reserved", "shipped"}, order.Warehouse)
	}, time.Minute, 20*time.Millisecond)
}
